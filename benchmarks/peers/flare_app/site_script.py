"""A site, through the Client API."""

import nvflare.client as flare
import workload

flare.init()
site = workload.Site(int(flare.get_site_name().split("-")[1]) - 1)
for _ in range(workload.settings()["rounds"]):
    received = flare.receive()
    if received is None:
        break
    names = sorted(received.params)
    arrays, weight = site.train([received.params[name] for name in names])
    flare.send(
        flare.FLModel(params=dict(zip(names, arrays, strict=False)), meta={"NUM_STEPS_CURRENT_ROUND": weight})
    )
flare.is_running()  # stay until the job ends
