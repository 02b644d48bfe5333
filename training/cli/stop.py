"""`samerun stop`."""

from argparse import Namespace

from training.cli.common import chosen_names, open_planner
from training.launch import jobs


def main(arguments: Namespace) -> None:
    planner = open_planner(arguments)
    live = list(jobs.own_live_jobs(planner.store, planner.member.id, planner.results))
    # A run that has left the settings can still have a job.
    chosen_names(planner, [name for name in arguments.runs if name not in {job.submission["run"] for job in live}])
    live = [job for job in live if not arguments.runs or job.submission["run"] in arguments.runs]
    if arguments.outdated:
        current = {run.spec.job for run in planner.current_runs()}
        live = [job for job in live if job not in current and not job.is_replay]
    jobs.stop(live)
    for job in live:
        spec = jobs.running_spec(job, planner.store)
        saved = f"; it is saved up to step {spec.trajectory.resume_step()}" if spec else ""
        print(f"{job.submission['run']}: stopped{saved}")
    if not live:
        print("No such job is training.")
