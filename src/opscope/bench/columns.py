"""The figures in a benchmark's report."""

from opscope.model.report import Column
from opscope.model.units import Unit


def _data(key: str, title: str, unit: Unit, meaning: str) -> Column:
    return Column(key, title, unit, meaning, data_only=True)


FORMAT = _data("bench_format", "Format", Unit.INDEX, "The version of this file's layout.")
SUITE = _data("suite", "Suite", Unit.TEXT, "The built-in suite; null for your own cases.")
MEASURED_AT = _data("measured_at", "Measured", Unit.TEXT, "When the run ended, in UTC.")
VERSIONS = _data("versions", "Versions", Unit.TEXT, "Python and each package that was loaded.")
PLATFORM = _data("platform", "Platform", Unit.TEXT, "The operating system and architecture.")
CPU_NAME = _data("cpu_name", "CPU", Unit.TEXT, "The host's processor.")
CORES = _data("cores", "Cores", Unit.COUNT, "The cores that the process could run on.")
MEMORY = _data("memory_bytes", "Memory", Unit.BYTES, "The host's memory.")
FLUSHED = _data("flush_cache", "Flushed", Unit.FLAG, "Whether each call began with cold caches.")

NAME = Column("name", "Name", Unit.NAME, "The case, its parameters and the contender.")
DEVICE = Column("device", "Device", Unit.TEXT, "The device that it ran on.")
DEVICE_NAME = _data("device_name", "Model", Unit.TEXT, "The device's product name.")
THREADS = _data("threads", "Threads", Unit.COUNT, "torch's thread count.")
MEDIAN = Column("median_us", "Median", Unit.MICROSECONDS, "The median time of one call.")
ITEMS_RATE = Column(
    "items_per_second", "Items", Unit.PER_SECOND, "The workload's items over the median time."
)
SPEEDUP = (
    Column("speedup", "Speed-up", Unit.RATIO, "The baseline's time over this one's."),
    Column("speedup_low", "95% low", Unit.RATIO, "The low end of its 95% confidence interval."),
    Column("speedup_high", "95% high", Unit.RATIO, "The high end of that interval."),
)
RESULTS = (
    NAME,
    DEVICE,
    Column("backend", "Back end", Unit.TEXT, "What ran the pruned lookups, if there were any."),
    MEDIAN,
    Column(
        "spread_percent",
        "Spread",
        Unit.PERCENT,
        "The interquartile range of the samples, as a share of the median.",
    ),
    ITEMS_RATE,
    Column("flops_per_second", "Compute", Unit.FLOPS_PER_SECOND, "Its FLOPs over the median time."),
    Column(
        "bytes_per_second", "Bandwidth", Unit.BYTES_PER_SECOND, "Its bytes over the median time."
    ),
    *SPEEDUP,
    Column(
        "compile_us",
        "Compile/init",
        Unit.MICROSECONDS,
        "How much longer than the median the first call took: compiling, loading and lazy set-up.",
        drop_order=1,
    ),
    Column(
        "cores_used",
        "Cores",
        Unit.NUMBER,
        "The process's CPU time over wall time, on the CPU: how many threads really worked.",
        drop_order=2,
    ),
    _data("case", "Case", Unit.NAME, "The name of the case's function."),
    _data("parameters", "Parameters", Unit.CODE, "The point of the grid."),
    _data("contender", "Contender", Unit.NAME, "Its key in the dict that the case returned."),
    _data("baseline", "Baseline", Unit.NAME, "The row that the speed-up is relative to."),
    _data("checked", "Checked", Unit.FLAG, "Whether the contenders' outputs were compared."),
    DEVICE_NAME,
    THREADS,
    _data("timer", "Timer", Unit.TEXT, "`events` on the device, or the host's `clock`."),
    _data("min_us", "Fastest", Unit.MICROSECONDS, "The fastest sample."),
    _data("mean_us", "Mean", Unit.MICROSECONDS, "The mean of the samples."),
    _data("iqr_us", "IQR", Unit.MICROSECONDS, "The interquartile range of the samples."),
    _data("first_call_us", "First call", Unit.MICROSECONDS, "The first call, which is no sample."),
    _data("warmup_calls", "Warm-up", Unit.COUNT, "Untimed calls after the two that verify it."),
    _data("calls_per_sample", "Calls", Unit.COUNT, "The calls that each sample is the mean of."),
    _data(
        "other_load_percent",
        "Other load",
        Unit.PERCENT,
        "The share of the cores that other processes took meanwhile.",
    ),
    _data("samples_us", "Samples", Unit.MICROSECONDS, "The time of one call, in each round."),
)
ACROSS_DEVICES = (
    NAME,
    DEVICE,
    Column("baseline_device", "Against", Unit.TEXT, "The first device that it ran on."),
    *SPEEDUP,
)
FAILURES = (
    NAME,
    DEVICE,
    Column("cause", "Cause", Unit.TEXT, "Why it has no timings."),
    Column("file", "File", Unit.PATH, "The file of yours in which the error arose."),
    Column("line", "Line", Unit.INDEX, "The line in that file."),
    _data("message", "Message", Unit.TEXT, "The error, which a warning repeats."),
)
PROFILED = (
    Column("result", "Result", Unit.NAME, "The name of the result that was profiled."),
    Column("result_device", "Device", Unit.TEXT, "The device of that result.", drop_order=1),
)
