"""The state machines, message by message."""

import contextlib
import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sketch_agg.errors import DataError, RoundAbandoned, RoundError
from sketch_agg.secagg import messages, shamir
from sketch_agg.secagg.client import Client
from sketch_agg.secagg.messages import HEADER, ProtocolError, Stage
from sketch_agg.secagg.packing import Field, unpack
from sketch_agg.secagg.parameters import choose_parameters, parameters_at_degree
from sketch_agg.secagg.server import Server

STAGES = list(Stage)[: Stage.DONE]
FIELDS = (Field(5, 12),)
FIVE = choose_parameters(5, 2, 1)
# A graph far too thin for its tolerance, so that tests can reach the unlikely cases.
THIN = dataclasses.replace(parameters_at_degree(12, 5, 0, 4), threshold=2)
ONLY_SHARES = {(Stage.SHARES, True), (Stage.MASKED_INPUT, False), (Stage.UNMASK, True)}
REPEATABLE = {"derandomize": True, "deadline": None, "database": None}


class Round:
    """Client i adds 2**i, so the sum spells out who is in it."""

    def __init__(self, parameters=FIVE, fields=FIELDS):
        self.server = Server(parameters, fields)
        self.fields = fields
        self.clients = [
            Client(parameters, fields, i, self.server.round_id) for i in range(parameters.clients)
        ]

    def reply(self, client, request=None):
        request = self.server.request(client) if request is None else request
        return self.clients[client].respond(request, [np.full(self.fields[0].length, 2**client)])

    def run(self, until=Stage.DONE, dropouts=None, alter=lambda stage, client, reply: reply):
        while (stage := self.server.stage) < until:
            for client in self.server.waiting:
                if (dropouts or {}).get(client) != stage:
                    self.server.receive(client, alter(stage, client, self.reply(client)))
            self.server.close_stage()
        return self

    def summed(self):
        (total,) = set(self.run().server.result()[0].tolist())
        return [client for client in range(len(self.clients)) if total >> client & 1]


def with_body(message, body):
    return message[: HEADER.size] + body


def damaged(message):
    """Cut, lengthened, or changed in any one byte of the header."""
    yield from (message[:size] for size in (0, HEADER.size - 1, len(message) - 1))
    yield from (message + bytes(extra) for extra in (1, 10**5))
    for i in range(HEADER.size):
        yield message[:i] + bytes([message[i] ^ 1]) + message[i + 1 :]


def rejected(receive, *arguments, match=None):
    with pytest.raises(ProtocolError, match=match):
        receive(*arguments)


def test_damaged_replayed_and_misdirected_messages_do_no_harm():
    this, other, earlier = Round(), Round(), []
    server = this.server
    for stage in STAGES:
        request = server.request(0)
        foreign = other.server.request(0)
        for bad in (*damaged(request), *earlier, foreign, server.request(1)):
            rejected(this.reply, 0, bad)
        reply = this.reply(0)
        rejected(this.reply, 0, request, match="late")

        foreign = other.reply(0)
        for bad in (*damaged(reply), *earlier, foreign, request):
            rejected(server.receive, 0, bad)
        for sender in (1, -1, 5):
            rejected(server.receive, sender, reply)
        server.receive(0, reply)
        rejected(server.receive, 0, reply, match="already replied")

        earlier += [request, reply]
        other.server.receive(0, foreign)
        this.run(stage + 1)
        other.run(stage + 1)
    rejected(server.receive, 0, reply, match="over")
    rejected(server.close_stage, match="over")
    assert this.summed() == [0, 1, 2, 3, 4]


@settings(max_examples=150, **REPEATABLE)
@given(st.sampled_from(STAGES), st.booleans(), st.data())
def test_fuzzed_bodies_are_rejected_cleanly_and_fuzzed_shares_do_no_harm(stage, to_server, data):
    this = Round().run(stage)
    message = this.reply(0) if to_server else this.server.request(0)
    body = bytearray(message[HEADER.size :])
    start = data.draw(st.integers(0, len(body)))
    junk = data.draw(st.binary(min_size=1, max_size=40))
    body[start : start + data.draw(st.sampled_from([len(junk), len(junk), 0, 92]))] = junk
    fuzzed = with_body(message, bytes(body))
    try:
        this.server.receive(0, fuzzed if to_server else this.reply(0, fuzzed))
    except ProtocolError:
        if to_server:
            this.server.receive(0, message)
        # A client that accepted the request has moved on, and only its reply was rejected.
        if to_server or this.clients[0].stage == stage:
            assert this.summed() == [0, 1, 2, 3, 4]
    except RoundAbandoned:
        assert this.clients[0].stage == Stage.ABANDONED
    else:
        # Nobody can tell a changed public key or masked input from another honest one.
        if (stage, to_server) in ONLY_SHARES:
            assert this.summed() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("stage", STAGES[:-1])
def test_a_late_client_stays_out(stage):
    this = Round().run(stage)
    late = this.reply(2)
    this.run(stage + 1, {2: stage})
    rejected(this.server.receive, 2, late, match="late")
    rejected(this.server.request, 2, match="missed a stage")
    assert this.summed() == [0, 1, 3, 4]


def test_a_request_that_skips_a_stage_is_rejected():
    this = Round().run(Stage.UNMASK)
    restarted = Client(FIVE, FIELDS, 0, this.server.round_id)
    rejected(restarted.respond, this.server.request(0), match="early")


def test_a_client_keeps_to_its_own_settings():
    server = Server(FIVE, FIELDS)
    for own in ((choose_parameters(5, 1, 1), FIELDS), (FIVE, [Field(5, 11)])):
        rejected(Client(*own, 0, server.round_id).respond, server.request(0), match="same config")
    rejected(Client, FIVE, FIELDS, 5, server.round_id, match="no client 5")
    rejected(Client, FIVE, FIELDS, 0, b"short", match="16 bytes")


def test_wrong_vectors_can_be_corrected():
    this = Round().run(Stage.MASKED_INPUT)
    with pytest.raises(DataError):
        this.clients[0].respond(this.server.request(0))
    with pytest.raises(RoundError, match="no sum yet"):
        this.server.result()
    assert this.summed() == [0, 1, 2, 3, 4]


def test_keys_of_low_order_are_rejected_on_both_sides():
    this = Round()
    reply = this.reply(0)
    rejected(this.server.receive, 0, with_body(reply, bytes(96)), match="low order")
    this.server.receive(0, reply)
    request = this.run(Stage.SHARES).server.request(0)
    rejected(this.reply, 0, request[:-32] + bytes(32), match="low order")
    assert this.summed() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("stage", [Stage.SHARES, Stage.MASKED_INPUT])
@pytest.mark.parametrize("first_neighbour", [0, 2, 5])
def test_neighbours_must_be_distinct_other_clients(stage, first_neighbour):
    this = Round().run(stage)
    request = this.server.request(0)
    body = bytes([first_neighbour]) + request[HEADER.size + 1 :]
    rejected(this.reply, 0, with_body(request, body))
    assert this.summed() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("stage", "record"),
    [(Stage.SHARES, messages.NEIGHBOUR_KEYS), (Stage.MASKED_INPUT, messages.NEIGHBOUR_SHARES)],
)
def test_a_client_will_not_go_on_with_too_few_neighbours(stage, record):
    this = Round().run(stage)
    with pytest.raises(RoundAbandoned, match="1 neighbours remain"):
        this.reply(0, this.server.request(0)[: HEADER.size + record.size])


def test_a_client_will_not_unmask_too_few_survivors():
    this = Round(THIN).run(Stage.UNMASK)
    request = this.server.request(0)
    rejected(this.reply, 0, with_body(request, b"\xfe\x0f"), match="as a survivor")
    rejected(this.reply, 0, with_body(request, b"\xff\x1f"), match="beyond")
    with pytest.raises(RoundAbandoned, match="6 clients remain, and it needs 7"):
        this.reply(0, with_body(request, b"\x3f\x00"))
    rejected(this.reply, 0, request, match="over")


def test_the_server_asks_for_no_shares_when_too_few_survive():
    this = Round()
    with pytest.raises(RoundAbandoned, match="2 of 5"):
        this.run(dropouts={0: Stage.KEYS, 1: Stage.SHARES, 2: Stage.MASKED_INPUT})
    assert this.server.waiting == []
    rejected(this.server.request, 4, match="over")
    with pytest.raises(RoundAbandoned):
        this.server.result()


def test_a_client_gives_one_kind_of_share_for_each_neighbour():
    # At threshold 1 a share is the secret itself, so equal secrets show as equal bytes.
    this = Round(choose_parameters(3, 2, 0)).run(Stage.UNMASK)
    first, second = (this.server.request(client) for client in (0, 1))
    as_survivor, as_dropout = (
        messages.cut(reply[HEADER.size :], shamir.SECRET_BYTES)
        for reply in (this.reply(0, first), this.reply(1, with_body(second, b"\x03")))
    )
    assert [a == b for a, b in zip(as_survivor, as_dropout, strict=True)] == [True, True, False]
    rejected(this.reply, 0, with_body(first, b"\x03"))
    rejected(this.reply, 1, second)


def test_masked_inputs_look_uniform_and_are_new_each_round():
    fields = [Field(16_000, 4)]
    first, second = (
        unpack(Round(fields=fields).run(Stage.MASKED_INPUT).reply(0)[HEADER.size :], fields)[0]
        for _ in range(2)
    )
    for values in (first, (first - second) % 16):
        assert np.abs(np.bincount(values, minlength=16) - 1000).max() < 220  # Seven deviations.


@settings(max_examples=60, **REPEATABLE)
@given(st.dictionaries(st.integers(0, 11), st.sampled_from(STAGES), max_size=7))
def test_dropouts_chosen_by_seat_give_the_sum_or_abort(by_seat):
    this = Round(THIN)
    dropouts = {int(this.server.graph.ring[seat]): stage for seat, stage in by_seat.items()}
    with contextlib.suppress(RoundAbandoned):
        this.run(dropouts=dropouts)
    if this.server.stage != Stage.ABANDONED:
        assert len(dropouts) <= THIN.max_dropouts
        assert this.summed() == [i for i in range(12) if dropouts.get(i) not in STAGES[:-1]]


@pytest.mark.parametrize(("seats", "cause"), [((0, 1, 6, 7), "cut"), ((0, 1, 2, 3), "neighbours")])
def test_unlucky_dropouts_end_the_round_before_unmasking(seats, cause):
    this = Round(THIN)
    dropouts = {int(this.server.graph.ring[seat]): Stage.MASKED_INPUT for seat in seats}
    with pytest.raises(RoundAbandoned, match=cause):
        this.run(Stage.UNMASK, dropouts)


def garbage_from(senders, in_stage):
    def alter(stage, client, reply):
        if stage != in_stage or client not in senders:
            return reply
        return with_body(reply, bytes([client + 1]) * (len(reply) - HEADER.size))

    return alter


def test_one_client_revealing_garbage_is_outvoted():
    this = Round().run(dropouts={4: Stage.MASKED_INPUT}, alter=garbage_from({1}, Stage.UNMASK))
    assert this.summed() == [0, 1, 2, 3]


@pytest.mark.parametrize("dropouts", [{}, {0: Stage.MASKED_INPUT}])
def test_more_garbage_is_caught_for_either_kind_of_secret(dropouts):
    with pytest.raises(RoundAbandoned, match="client 0's secret do not give"):
        Round().run(dropouts=dropouts, alter=garbage_from({1, 2}, Stage.UNMASK))


def test_shares_that_nobody_can_decrypt_abandon_the_round():
    with pytest.raises(RoundAbandoned, match="1 shares of client 3's secret"):
        Round().run(alter=garbage_from({3}, Stage.SHARES))


def test_one_undecryptable_share_does_no_harm():
    def spoil_last(stage, client, reply):
        return reply[:-16] + bytes(16) if stage == Stage.SHARES else reply

    assert Round().run(alter=spoil_last).summed() == [0, 1, 2, 3, 4]
