from hypothesis import HealthCheck, settings


def seeded(examples, **more):
    """The same examples on every run, however busy the machine is."""
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        **more,
    )
