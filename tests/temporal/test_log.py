from hypothesis import given
from hypothesis import strategies as st

from microcrew.events import NodeStarted
from microcrew.temporal.mailbox import Log, Reader
from microcrew.temporal.payloads import Values


@given(st.lists(st.permutations("aabcde"), min_size=1), st.data())
def test_each_entry_is_given_once_however_often_workers_reorder_the_log(orders, data):
    reader, given_out = Reader(Values([])), []
    for time, order in enumerate(orders, 1):
        log, more = Log(Values([])), True
        for name in order if time == len(orders) else order[: data.draw(st.integers(0, 6))]:
            log.add(NodeStarted("run", name, 1 / time, (name,)))
        while more:
            page, more = log.page(*reader.place)
            given_out += reader.entries(page)

    assert sorted(event.node for event in given_out) == list("aabcde")
