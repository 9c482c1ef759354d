"""FedAvg through the Message API."""

import workload
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()


@client.train()
def train(message, context):
    site = workload.Site(context.node_config["index"])
    arrays, weight = site.train(message.content["arrays"].to_numpy_ndarrays())
    reply = RecordDict({"arrays": ArrayRecord(arrays), "metrics": MetricRecord({"num-examples": weight})})
    return Message(reply, reply_to=message)


@server.main()
def serve(grid, context):
    s = workload.settings()
    strategy = FedAvg(fraction_evaluate=0.0, min_train_nodes=s["sites"], min_available_nodes=s["sites"])
    strategy.start(
        grid,
        ArrayRecord(workload.initial()),
        num_rounds=s["rounds"],
        evaluate_fn=lambda done, record: workload.mark(done, record.to_numpy_ndarrays),
    )
