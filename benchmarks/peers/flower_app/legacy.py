"""FedAvg through the deprecated start_server and start_client: one gRPC stream a site, no polling."""

import sys

import workload
from flwr.client import NumPyClient, start_client
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg


class Trainer(NumPyClient):
    def __init__(self, index):
        self.site = workload.Site(index)

    def fit(self, parameters, config):
        return *self.site.train(parameters), {}


if len(sys.argv) > 2:
    start_client(
        server_address=sys.argv[1],
        client=Trainer(int(sys.argv[2])).to_client(),
        insecure=True,
        max_retries=10,
    )
else:
    s = workload.settings()
    strategy = FedAvg(
        fraction_evaluate=0.0,
        min_fit_clients=s["sites"],
        min_available_clients=s["sites"],
        accept_failures=False,
        initial_parameters=ndarrays_to_parameters(workload.initial()),
        evaluate_fn=lambda done, arrays, _: workload.mark(done, lambda: arrays),
    )
    start_server(server_address=sys.argv[1], config=ServerConfig(s["rounds"]), strategy=strategy)
