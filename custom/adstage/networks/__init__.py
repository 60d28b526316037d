"""X-FASNet, GSCANet and their blocks. Only torch and MONAI layers are used here."""

from adstage.networks.gscanet import GSCANet
from adstage.networks.vgg import VGG
from adstage.networks.xfasnet import XFASNet

__all__ = ["VGG", "GSCANet", "XFASNet"]
