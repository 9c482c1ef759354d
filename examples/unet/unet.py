"""MONAI's 3-D U-Net, with its own loss."""

from monai.losses import DiceCELoss
from monai.networks.nets import UNet


def build(channels: int, classes: int) -> dict[str, object]:
    return {
        "model": UNet(3, channels, classes, channels=(8, 16, 32), strides=(2, 2), num_res_units=1),
        # Masks come as (batch, 1, depth, height, width), as MONAI's losses take them.
        "loss": DiceCELoss(include_background=False, to_onehot_y=True, softmax=True),
    }
