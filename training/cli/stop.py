"""`samerun stop`."""

from argparse import Namespace

from training.cli.common import chosen_names, open_planner
from training.launch import jobs


def main(arguments: Namespace) -> None:
    planner = open_planner(arguments)
    live = list(jobs.live_jobs(planner.store, planner.results))
    # A run that has left the settings can still have a job.
    chosen_names(planner, [name for name in arguments.runs if name not in {job.submission["run"] for job in live}])
    live = [job for job in live if not arguments.runs or job.submission["run"] in arguments.runs]
    if arguments.outdated:
        current = {spec.job for spec in planner.current_specs()}
        live = [job for job in live if job not in current]
    jobs.stop(live)
    for job in live:
        step = jobs.running_spec(job, planner.store).trajectory.resume_step()
        print(f"{job.submission['run']}: stopped; it is saved up to step {step}")
    if not live:
        print("No such job is training.")
