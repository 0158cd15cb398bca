"""`python -m torch_npu.utils.collect_env` prints what a bug report needs."""

import torch_npu
from torch.utils import collect_env
from torch_npu.npu.utils import get_cann_version


def main() -> None:
    print(f"torch_npu version: {torch_npu.__version__} (no Ascend card: this is foothill)")
    print(f"CANN version: {get_cann_version()} (nominal)")
    print(collect_env.get_pretty_env_info())


if __name__ == "__main__":
    main()
