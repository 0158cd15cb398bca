"""What the card's profiler can collect besides operators."""

import enum
import warnings
from dataclasses import dataclass, fields


class ProfilerLevel(enum.StrEnum):
    Level0 = "Level0"
    Level1 = "Level1"
    Level2 = "Level2"
    Level_none = "Level_none"


class AiCMetrics(enum.StrEnum):
    AiCoreNone = "ACL_AICORE_NONE"
    ArithmeticUtilization = "ACL_AICORE_ARITHMETIC_UTILIZATION"
    L2Cache = "ACL_AICORE_L2_CACHE"
    Memory = "ACL_AICORE_MEMORY_BANDWIDTH"
    MemoryAccess = "ACL_AICORE_MEMORY_ACCESS"
    MemoryL0 = "ACL_AICORE_L0B_AND_WIDTH"
    MemoryUB = "ACL_AICORE_MEMORY_UB"
    PipeUtilization = "ACL_AICORE_PIPE_UTILIZATION"
    ResourceConflictRatio = "ACL_AICORE_RESOURCE_CONFLICT_RATIO"


class ExportType(enum.StrEnum):
    Db = "db"
    Text = "text"


class HostSystem(enum.StrEnum):
    CPU = "cpu"
    DISK = "disk"
    MEM = "mem"
    NETWORK = "network"
    NUMA = "numa"
    OSRT = "osrt"


@dataclass
class _ExperimentalConfig:
    """These settings choose the card's hardware counters and file types. A change from the defaults warns."""

    profiler_level: str = ProfilerLevel.Level0
    aic_metrics: str = AiCMetrics.PipeUtilization
    l2_cache: bool = False
    msprof_tx: bool = False
    mstx: bool = False
    data_simplification: bool = True
    record_op_args: bool = False
    op_attr: bool = False
    gc_detect_threshold: float | None = None
    export_type: str | list[str] = ExportType.Text
    host_sys: list[str] | None = None
    mstx_domain_include: list[str] | None = None
    mstx_domain_exclude: list[str] | None = None
    sys_io: bool = False
    sys_interconnection: bool = False

    def __post_init__(self) -> None:
        always_on = ("mstx", "msprof_tx")
        changed = [
            field.name
            for field in fields(self)
            if field.name not in always_on and getattr(self, field.name) not in (field.default, [field.default], [])
        ]
        if changed:
            warnings.warn(
                f"foothill has no hardware counters and writes text files only, so {', '.join(changed)} has no effect",
                stacklevel=3,
            )
