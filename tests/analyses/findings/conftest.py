import pytest

import opscope

#: The findings that advise a faster way to do the same work.
ADVICE = {
    *("manual_attention", "no_kv_cache", "dense_embedding_gradients", "anomaly_detection"),
    *("float64", "float32_matmuls", "layout_conversions", "gradients_in_inference"),
    "emulated_precision",
}


@pytest.fixture
def advice():
    return lambda trace: {f.code: f for f in opscope.summary(trace).findings if f.code in ADVICE}


@pytest.fixture
def advice_on(advice):
    """Record real steps on one thread."""
    import torch

    def record(step, steps=3):
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        plan = torch.profiler.schedule(wait=0, warmup=1, active=steps, repeat=1)
        try:
            with torch.profiler.profile(record_shapes=True, schedule=plan) as profiler:
                for _ in range(steps + 1):
                    step()
                    profiler.step()
        finally:
            torch.set_num_threads(threads)
        return advice(profiler)

    return record
