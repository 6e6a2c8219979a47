from datetime import UTC, datetime

from tests.support.probes import Probe


async def test_a_rule_moves_its_runs_and_ends_with_nothing_left_to_deliver(cloud, google):
    fridays = Probe(rrule="FREQ=WEEKLY;BYDAY=FR;BYHOUR=9", holidays="DE", if_excluded="after", max_runs=3)
    cloud.advance(seconds=(datetime(2041, 4, 10, tzinfo=UTC) - google.now()).total_seconds())
    await cloud.start_and_stop()
    await cloud.run_for(days=30)
    await cloud.maintain()

    assert [each.day for each in fridays.starts] == [12, 23, 26]
    assert google.waiting() == []
    service = await cloud.service()
    assert (await service.get_schedule("tick")).state == "finished"
    assert (await service.health()).problems == []
