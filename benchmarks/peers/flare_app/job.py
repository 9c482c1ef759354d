"""Builds the job with the Job API (the FedAvg recipe does not expose task_check_period) and runs it."""

import os
from pathlib import Path

import workload
from nvflare.app_common.ccwf.ccwf_job import CCWFJob, SwarmClientConfig, SwarmServerConfig
from nvflare.app_common.ccwf.comps.simple_model_shareable_generator import SimpleModelShareableGenerator
from nvflare.app_common.workflows.fedavg import FedAvg
from nvflare.job_config.api import FedJob
from nvflare.job_config.script_runner import FrameworkType, ScriptRunner
from parts import MarkingAggregator, Persistor, Trainer

POLL = 0.05

os.chdir(Path(__file__).resolve().parent)
s = workload.settings()
sites, tuned = s["sites"], not s["defaults"]
trainer = Trainer() if s["executor"] else ScriptRunner("site_script.py", framework=FrameworkType.NUMPY)
if s["mode"] == "fedavg":
    job = FedJob("bench", min_clients=sites)
    switches = {"task_check_period": POLL} if tuned else {}
    persistor = job.to_server(Persistor(), id="persistor")
    job.to_server(FedAvg(num_clients=sites, num_rounds=s["rounds"], persistor_id=persistor, **switches))
    job.to_clients(trainer, tasks=["train"])
else:
    job = CCWFJob("bench", min_clients=sites, executor_tasks=["train"])
    switches = (
        {
            "learn_task_check_interval": POLL,
            "request_to_submit_result_interval": POLL,
            "max_concurrent_submissions": sites,
            "memory_gc_rounds": 0,
        }
        if tuned
        else {}
    )
    job.add_swarm(
        SwarmServerConfig(num_rounds=s["rounds"], starting_client="site-1"),
        SwarmClientConfig(
            trainer,
            Persistor(),
            SimpleModelShareableGenerator(),
            MarkingAggregator(),
            min_responses_required=sites,
            **switches,
        ),
    )
if tuned and s["mode"] == "fedavg":  # swarm sites do not fetch their rounds from the server
    job.to_server({"server": {"task_request_interval": POLL}})
job.simulator_run(str(workload.folder() / "workspace"), n_clients=sites, threads=sites)
