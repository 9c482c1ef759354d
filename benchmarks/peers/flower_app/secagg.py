"""FedAvg under SecAgg+, which needs the older strategy API (LegacyContext)."""

import workload
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp


class Trainer(NumPyClient):
    def __init__(self, index):
        self.index = index

    def fit(self, parameters, config):
        return *workload.Site(self.index).train(parameters), {}


client = ClientApp(lambda context: Trainer(context.node_config["index"]).to_client(), mods=[secaggplus_mod])
server = ServerApp()


@server.main()
def serve(grid, context):
    s = workload.settings()
    strategy = FedAvg(
        fraction_evaluate=0.0,
        min_fit_clients=s["sites"],
        min_available_clients=s["sites"],
        accept_failures=False,
        initial_parameters=ndarrays_to_parameters(workload.initial()),
        evaluate_fn=lambda done, arrays, _: workload.mark(done, lambda: arrays),
    )
    heaviest = len(workload.load("site0")) if s["workload"] == "w1" else workload.W2_WEIGHT
    secure = SecAggPlusWorkflow(
        num_shares=1.0, reconstruction_threshold=s["sites"] * 3 // 4, max_weight=heaviest
    )
    DefaultWorkflow(fit_workflow=secure)(grid, LegacyContext(context, ServerConfig(s["rounds"]), strategy))
