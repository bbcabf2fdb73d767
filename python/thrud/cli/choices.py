"""The values of the options that several commands share, for their help."""

from thrud._core.support import formats, gpu_platforms

FORMATS = ", ".join(formats())
PLATFORMS = ", ".join(gpu_platforms())
DEVICE = "cpu, cuda or cuda:N. The default is the GPU, if any."
