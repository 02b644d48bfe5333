"use strict";
// What page_data.py put into the page, and arithmetic on its curves. A curve is {x, y}, sorted by x.

const data = JSON.parse(document.getElementById("data").textContent);
const runs = new Map(data.runs.map((run) => [run.name, run]));

const highest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const lowest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const mean = (values) => values.reduce((a, b) => a + b, 0) / values.length;

function deviation(values) {
  const centre = mean(values);
  return values.length > 1 ? Math.sqrt(values.reduce((sum, value) => sum + (value - centre) ** 2, 0) / (values.length - 1)) : 0;
}

const thousands = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const whole = (value) => thousands.format(value);
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

// page_data.py has rounded to as many digits, so a measured value is not rounded twice.
function rounded(value, digits = 6) {
  const short = Number(value.toPrecision(digits));
  return Math.abs(short) >= 1e6 ? short.toExponential().replace("+", "") : String(short);
}

// Plotly reads a subset of HTML in every label.
const literal = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const plain = (label) => new DOMParser().parseFromString(label.replaceAll("<br>", ", "), "text/html").body.textContent;
const shortened = (text, most) => (text.length <= most ? text : `${text.slice(0, most / 2 - 1)}…${text.slice(-most / 2)}`);

const timeUnit = (seconds) => (seconds > 7200 ? [3600, "hours"] : seconds > 300 ? [60, "minutes"] : [1, "seconds"]);
const [unitSeconds, unitName] = timeUnit(highest(data.runs.map((run) => run.clock.seconds.at(-1))));

function interpolate(xs, ys, x) {
  if (x <= xs[0]) return ys[0];
  if (x >= xs.at(-1)) return ys.at(-1);
  let [low, high] = [0, xs.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    [low, high] = xs[middle] <= x ? [middle, high] : [low, middle];
  }
  return ys[low] + ((ys[high] - ys[low]) * (x - xs[low])) / (xs[high] - xs[low]);
}

const reading = (run, key, step) => interpolate(run.clock.step, run.clock[key], step);
const AXES = {
  step: { title: "Step", at: (run, step) => step, tell: (x) => `step ${whole(x)}` },
  tokens: { title: "Tokens", at: (run, step) => reading(run, "tokens", step), tell: (x) => counted(x, "token") },
  flops: {
    title: "FLOPs",
    at: (run, step) => run.flopsPerToken && run.flopsPerToken * reading(run, "tokens", step),
    tell: (x) => `${rounded(x ?? 0, 3)} FLOPs`,
  },
  seconds: {
    title: `Training time (${unitName})`,
    at: (run, step) => reading(run, "seconds", step) / unitSeconds,
    tell: (x) => `${rounded(x, 3)} ${unitName}`,
  },
};

// The window is centred and grows with the step, so the steep start of a curve is neither delayed nor flattened.
function smooth({ x, y }, share) {
  const stepsIn = x.map((_, i) => ((x[i + 1] ?? x[i] + 1) - (x[i - 1] ?? x[i] - 1)) / 2);
  let [first, end] = [0, 0];
  const around = (centre) => {
    while (x[first] < centre * (1 - share)) first++;
    while (x[end] <= centre * (1 + share)) end++;
    let [sum, count] = [0, 0];
    for (let i = first; i < end; i++) [sum, count] = [sum + y[i] * stepsIn[i], count + stepsIn[i]];
    return Number((sum / count).toPrecision(9)); // A constant curve stays constant.
  };
  return { x, y: x.map(around) };
}

// For each x of the longest curve: the values of all curves that reach it, as long as at least two do.
function sideBySide(curves) {
  const longest = curves.reduce((a, b) => (b.x.at(-1) > a.x.at(-1) ? b : a));
  const at = (x) => curves.filter((c) => c.x[0] <= x && x <= c.x.at(-1)).map((c) => interpolate(c.x, c.y, x));
  return longest.x.map((x) => ({ x, values: at(x) })).filter(({ values }) => values.length >= Math.min(2, curves.length));
}
