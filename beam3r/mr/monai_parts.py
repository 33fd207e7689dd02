"""All that we use of MONAI. Importing it takes seconds, so callers wait until they need it."""

from unittest.mock import patch

import torch

# MONAI 1.6 marks two classes that we never use with this decorator, which PyTorch 2.16 no longer has.
with patch.object(torch.jit, "interface", lambda marked: marked, create=True):
    from monai import transforms
    from monai.inferers import sliding_window_inference
    from monai.networks.nets import BasicUNet, SwinUNETR

__all__ = ["BasicUNet", "SwinUNETR", "sliding_window_inference", "transforms"]
