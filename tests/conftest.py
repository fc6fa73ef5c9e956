import hypothesis

from sketch_agg.runtime.process import configure_process

configure_process()
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")
