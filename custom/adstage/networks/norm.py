"""Batch norm for any number of dimensions and any batch size."""

import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm


class BatchNorm(_BatchNorm):
    """Uses its running statistics when a batch holds a single value a channel, where torch's own raises."""

    def _check_input_dim(self, input: Tensor) -> None:
        """Channels are the second axis of whatever comes."""

    def forward(self, x: Tensor) -> Tensor:
        if self.training and x.numel() == x.shape[1]:
            return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        return super().forward(x)
