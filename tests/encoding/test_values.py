"""The types that apps really use arrive as a direct call would see them, and finished work stays finished."""

import enum
import json
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import cached_property
from http import HTTPStatus
from ipaddress import IPv4Address, IPv6Network
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, NotRequired, TypedDict, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest
from asyncpg.pgproto import pgproto
from dateutil import tz

from litestar_queues import PayloadError, current_job, step, task
from litestar_queues.testing import QueueTester
from tests.support.queue import run_sql

T = TypeVar("T")
BERLIN = ZoneInfo("Europe/Berlin")
BEFORE_SPRING = datetime(2027, 3, 27, 9, tzinfo=BERLIN)
AN_ID = UUID("0b0e7a52-3c5f-4d0b-9f43-5f3f7c1d2e9a")
IN_WINTER = datetime(2027, 1, 4, 9, tzinfo=timezone(timedelta(hours=1), "CET"))
SECRET = "hunter" + "2"
UserId = NewType("UserId", UUID)


class Colour(enum.StrEnum):
    RED = "red"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Row(dict):
    pass


@dataclass
class Created:
    id: int


@dataclass
class Deleted:
    id: int


@dataclass
class Purged(Deleted):
    at: datetime


@dataclass
class Box(Generic[T]):
    content: T
    checked: bool = field(init=False, default=False)


@dataclass
class Reply:
    body: Any


@dataclass
class Tree:
    at: datetime | None
    children: list["Tree"]


@attrs.define
class Upload:
    _path: Path | str
    at: datetime


class Packed(msgspec.Struct, array_like=True, tag=True):
    at: datetime


class Sparse(msgspec.Struct, rename="camel", omit_defaults=True):
    due_at: datetime
    note: str | msgspec.UnsetType | None = msgspec.UNSET


class Span(NamedTuple):
    start: datetime
    end: datetime | None = None


class Entry(TypedDict):
    at: datetime
    note: NotRequired[str]


class Patch(pydantic.BaseModel):
    name: str | None = None
    email: str | None = None


class AdminPatch(Patch):
    role: str = "user"


class Twin(pydantic.BaseModel):
    name: str | None = None


class Form(pydantic.BaseModel, extra="allow"):
    patches: list[Patch] = []
    token: UUID = pydantic.Field(default_factory=uuid4)
    site: pydantic.HttpUrl | None = None
    scan: bytes = b""
    at: pydantic.AwareDatetime | None = None
    hidden: int = pydantic.Field(0, exclude=True, ge=0)


class Patches(pydantic.BaseModel):
    by_id: dict[int, Patch] = {}
    by_name: dict[str, Patch] = {}


class Page(pydantic.BaseModel, Generic[T]):
    item: T


class Event(pydantic.BaseModel):
    colour: Colour
    details: dict[str, Any] = {}


class Price(pydantic.BaseModel):
    cents: Annotated[int, pydantic.AfterValidator(lambda euros: 100 * euros)]


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


@dataclass
class Basket:
    counts: list[pydantic.PositiveInt]


class Plan(enum.Enum):
    FREE = "free"
    PRO = "pro"


class Subscription(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(use_enum_values=True)
    plan: Plan
    colours: list[Colour] = []
    earlier: Plan = Plan.FREE


class Tags(pydantic.BaseModel):
    names: Annotated[list[str], pydantic.BeforeValidator(lambda text: text.split(","))]


class History(pydantic.BaseModel):
    last: deque[int] = deque()
    all: Sequence[int] = []
    at: datetime | None = None


def described(value):
    """`repr` shows types and zones, but not which of a model's fields are set."""
    if isinstance(value, pydantic.BaseModel):
        return type(value).__name__, sorted(value.model_fields_set), described(dict(value))
    if isinstance(value, Box | list):
        return [described(each) for each in (value if isinstance(value, list) else [value.content, value.checked])]
    return {repr(key): described(each) for key, each in value.items()} if type(value) is dict else repr(value)


def echo_of(annotation, name="echo"):
    async def echo(value: annotation) -> annotation:
        return value

    return task(name)(echo)


ARRIVE = [
    (datetime, BEFORE_SPRING),
    (datetime, datetime(2027, 1, 1, tzinfo=ZoneInfo("Europe/London"))),
    (datetime, datetime(1850, 1, 1, tzinfo=BERLIN)),
    (datetime, datetime(2030, 10, 27, 2, 30, fold=1)),  # noqa: DTZ001
    (Annotated[datetime, msgspec.Meta(tz=True)], BEFORE_SPRING),
    (time, time(9, tzinfo=BERLIN)),
    (datetime | int | None, BEFORE_SPRING),
    (dict[datetime, Sequence[datetime]], {BEFORE_SPRING: [BEFORE_SPRING]}),
    (Mapping[int, frozenset[datetime]], {1: frozenset({BEFORE_SPRING})}),
    (tuple[int, datetime], (1, BEFORE_SPRING)),
    (Tree, Tree(None, [Tree(BEFORE_SPRING, [])])),
    (Box[datetime], Box(BEFORE_SPRING)),
    (Packed, Packed(BEFORE_SPRING)),
    (Sparse, Sparse(BEFORE_SPRING)),
    (Span, Span(BEFORE_SPRING)),
    (Entry, {"at": BEFORE_SPRING}),
    (Upload, Upload("a/b", BEFORE_SPRING)),
    (Patch, Patch(name="Ada")),
    (Patch, Patch(email=None)),
    (Patch | None, AdminPatch(name="Ada")),
    (Box[Patch], Box(Patch())),
    (Form, Form(patches=[Patch(name="Ada"), Patch(email=None)], more=[1])),
    (Form, Form(patches=[Patch()], scan=b"\xff\0", at=BEFORE_SPRING, site="https://example.com", hidden=3)),
    (Patches, Patches(by_id={1: Patch(name="Ada")}, by_name={"a": Patch(email=None), "b.c": Patch()})),
    (Patches, Patches(by_name={"a": Patch(email=None)})),
    (Price, Price(cents=2)),
    (pydantic.RootModel[list[Patch]], pydantic.RootModel[list[Patch]]([Patch(name="Ada")])),
    (pydantic.HttpUrl, pydantic.HttpUrl("https://example.com/a?b=c")),
    (pydantic.AwareDatetime, BEFORE_SPRING),
    (pydantic.AwareDatetime, datetime(2030, 1, 1, tzinfo=UTC)),
    (list[pydantic.IPvAnyAddress], [IPv4Address("192.0.2.1")]),
    (pydantic.JsonValue, {"a": [1, None]}),
    (pydantic.PositiveInt, 1),
    (Path, Path("a/b")),
    (dict[PurePosixPath, ZoneInfo], {PurePosixPath("/a"): BERLIN}),
    (IPv4Address | IPv6Network, IPv6Network("2001:db8::/32")),
    (UUID | str, AN_ID),
    (UUID | str, str(AN_ID)),
    (str | UserId | None, AN_ID),
    (str | Colour, Colour.RED),
    (Literal["all"] | date, "all"),
    (list[UUID] | list[str], [str(AN_ID)]),
    (list[Created | Deleted], [Deleted(1), Created(2), Purged(3, BEFORE_SPRING)]),
    (Patch | Twin, Twin(name="Ada")),
    (dict[str, int], Counter(a=2)),
    (Mapping[int, list[datetime]] | None, defaultdict(list, {1: [BEFORE_SPRING]})),
    (deque[int], deque([1])),
    (Counter[str], Counter(a=2)),
    (Tags, Tags(names="a,b")),
    (Sequence[int], (1, 2)),
    (Iterable[int] | None, {1}),
    (Box[Sequence[int]], Box((1, 2))),
    (datetime, IN_WINTER),
    (list[datetime], [IN_WINTER.astimezone(timezone(timedelta(hours=-5), "Eastern Standard Time"))]),
    (History, History(all=(1, 2), at=IN_WINTER)),
    (Subscription, Subscription(plan="pro", colours=[Colour.RED])),
    (OrderedDict[str, int], OrderedDict(b=1, a=2)),
    (dict[str, str], {"__as__": "dict", "value": "mine"}),
]


async def test_values_arrive_and_return_as_a_direct_call_would_have_them(queue):
    for place, (annotation, value) in enumerate(ARRIVE):
        await echo_of(annotation, f"echo {place}").enqueue(value)
    jobs = sorted(await queue.run_due(), key=lambda job: job.id)
    assert [(job.error, described(job.result)) for job in jobs] == [(None, described(value)) for _, value in ARRIVE]
    shown = [json.dumps([job.to_dict(), job.summary()]) for job in jobs]
    assert [text for text in shown if "__" in text and "mine" not in text] == []


async def test_a_signal_arrives_as_an_argument_would():
    signals = [
        (list[Patch], [Patch(name="Ada")]),
        (dict[str, Span], {"a": Span(BEFORE_SPRING)}),
        (dict, {"at": BEFORE_SPRING, 1: (AN_ID, Colour.RED)}),
        (datetime, BEFORE_SPRING),
        (UUID | str, AN_ID),
        (Colour, Colour.RED),
    ]

    @task
    async def listen() -> list[str]:
        return [repr(described(await current_job().receive("news", kind))) for kind, _ in signals]

    async with QueueTester() as queue:
        job = await listen.enqueue()
        for _, value in signals:
            await queue.service.send_signal(job.id, "news", value)
        await queue.run_due()
        assert (await job.refresh()).result == [repr(described(value)) for _, value in signals]


@pytest.mark.parametrize(
    ("annotation", "given", "arrives"),
    [
        (Span, (BEFORE_SPRING, None), Span(BEFORE_SPRING)),
        (Sparse, {"dueAt": BEFORE_SPRING}, Sparse(BEFORE_SPRING)),
        (Form, {"token": AN_ID, "at": BEFORE_SPRING}, Form(token=AN_ID, at=BEFORE_SPRING)),
        (Page[datetime], Page(item=BEFORE_SPRING), Page[datetime](item=BEFORE_SPRING)),
        (Path, "a/b", Path("a/b")),
        (Counter[str], {"a": 2}, Counter(a=2)),
        (pydantic.HttpUrl, "https://example.com", pydantic.HttpUrl("https://example.com")),
    ],
)
async def test_a_plain_spelling_arrives_as_its_type_with_its_zones(annotation, given, arrives):
    async with QueueTester() as queue:
        await echo_of(annotation).enqueue(given)
        assert [described(job.result) for job in await queue.run_due()] == [described(arrives)]


async def test_a_day_later_is_the_same_hour_and_a_patch_names_only_what_was_set(queue):
    @task
    async def apply(patch: Patch, at: datetime) -> str:
        return f"{patch.model_dump(exclude_unset=True)} {(at + timedelta(days=1)).isoformat()}"

    await apply.enqueue(Patch(name="Ada"), BEFORE_SPRING)
    assert [job.result for job in await queue.run_due()] == ["{'name': 'Ada'} 2027-03-28T09:00:00+02:00"]


async def test_untyped_arguments_and_metadata_keep_the_standard_types(queue):
    given = {"id": AN_ID, "at": BEFORE_SPRING, "sizes": {1: (Decimal("1.10"), b"\xff")}, "file": Path("a")}

    @task
    async def show(value) -> str:
        return repr(value)

    await show.using(metadata=given).enqueue(given)
    [job] = await queue.run_due()
    assert job.result == repr(job.metadata) == repr(given)
    assert job.to_dict()["metadata"]["id"] == job.to_dict()["arguments"]["value"]["id"] == str(AN_ID)


async def test_the_uuid_of_a_row_that_asyncpg_read_needs_no_annotation(queue):
    @task
    async def look(details: dict[str, Any]) -> str:
        return repr([details, current_job().record.metadata])

    details = {"id": pgproto.UUID(str(AN_ID))}
    await look.using(metadata=details).enqueue(details)
    assert [job.result for job in await queue.run_due()] == [repr([{"id": AN_ID}] * 2)]


async def test_subclasses_of_plain_types_keep_their_class_where_nothing_names_it(queue):
    class Size(enum.Enum):
        LARGE = (4, 3)

    seen = []

    @task
    async def show(value, items: dict[str, Any], reply: Reply, event: Event) -> None:
        seen.append(repr([value, items["a"], reply.body, event.details["a"], current_job().record.metadata["a"]]))

    values = [Colour.RED, Access.READ | Access.WRITE, HTTPStatus.OK, Size.LARGE, [{"b": Colour.RED}], {Colour.RED: 1}]
    values += [Counter(a=2), OrderedDict(b=1, a=2), defaultdict(list, {1: [2]}), {"__as__": "Counter", "value": 1}]
    for each in values:
        args = each, {"a": each}, Reply(each), Event(colour="red", details={"a": each})
        await show.using(metadata={"a": each}).enqueue(*args)
        await queue.service.enqueue_many(show.using(metadata={"a": each}), [args])
    assert {job.status for job in await queue.run_due()} == {"completed"}
    assert sorted(seen) == sorted(2 * [repr(5 * [each]) for each in values])


async def test_a_field_that_equality_overlooks_arrives_as_it_is():
    @dataclass
    class Noted:
        note: Any = field(compare=False)

    @attrs.define
    class Tagged:
        note: Any = attrs.field(eq=False)

    class Entity(msgspec.Struct):
        note: Any
        __hash__ = None

        def __eq__(self, other):
            return True

    @task
    async def show(*values: Noted | None, tagged: Tagged, entity: Entity) -> str:
        return repr([each.note for each in (*values, tagged, entity)])

    async with QueueTester() as queue:
        await show.enqueue(Noted(note := (AN_ID, Decimal(1))), tagged=Tagged((1,)), entity=Entity({1}))
        await show.enqueue(Noted((1,)), tagged=Tagged(note), entity=Entity(note))
        assert [job.result for job in await queue.run_due()] == [repr([note, (1,), {1}]), repr([(1,), note, note])]


async def test_a_job_waits_for_a_worker_that_has_its_enum_and_its_record_can_be_read(queue, url):
    job = await echo_of(Any).using(metadata={"colour": Colour.RED}).enqueue(Colour.RED)
    moved = ", ".join(f"{each} = replace({each}, 'test_values', 'elsewhere')" for each in ("payload", "metadata"))
    run_sql(url, f"UPDATE litestar_queues_jobs SET {moved}")
    await queue.run_due()
    record = await queue.service.get_job(job.id)
    assert (record.status, record.args, record.metadata) == ("scheduled", ("red",), {"colour": "red"})
    assert "elsewhere.Colour is not imported here" in record.error


async def test_a_process_that_knows_only_the_name_can_spell_typed_arguments_with_enums(open_service):
    event = OrderedDict(colour=Colour.RED, details={"id": AN_ID})
    await (await open_service(tasks=[])).enqueue("typed", Colour.RED, event, Counter(id=1), Counter({Colour.RED: 1}))

    @task
    async def typed(colour: str, event: Event, created: Created, counts: dict[str, int]) -> str:
        return repr((colour, event, created, counts))

    async with QueueTester(await open_service()) as queue:
        [job] = await queue.run_due()
    assert job.result == repr(("red", Event(**event), Created(1), Counter(red=1)))


async def test_a_process_that_knows_only_the_name_can_pass_standard_types(open_service):
    given = AN_ID, BEFORE_SPRING, (1, 2), AN_ID
    await (await open_service(tasks=[])).enqueue("typed", *given)

    @task
    async def typed(one: UUID, at: datetime, pair: tuple[int, int], either: str | UUID) -> str:
        return repr((one, at, pair, either))

    async with QueueTester(await open_service()) as queue:
        assert [job.result for job in await queue.run_due()] == [repr(given)]


async def test_calls_of_one_task_may_change_shape_from_job_to_job(queue):
    @task
    async def show(at: datetime | None = None, file: Path | None = None, *, note: str | None = "") -> str:
        return repr((at, file, note))

    noon = datetime(2030, 1, 1, 12, tzinfo=UTC)
    calls = [((), {}), ((noon,), {}), ((noon,), {"note": None}), ((noon, Path("a")), {}), ((BEFORE_SPRING, None), {})]
    calls = [each for each in calls + calls[::-1] for _ in range(2)]
    jobs = [await show.enqueue(*args, **kwargs) for args, kwargs in calls]
    results = {job.id: job.result for job in await queue.run_due()}
    assert [results[job.id] for job in jobs] == [await show(*args, **kwargs) for args, kwargs in calls]


async def test_payloads_are_readable_and_those_without_marks_mean_what_they_did(queue, url):
    @task
    async def look(patch: Patch, at: datetime) -> str:
        return f"{sorted(patch.model_fields_set)} {at.tzinfo}"

    stored = '[[{"name":"Ada","email":null%s},"2027-03-27T09:00:00+01:00%s"],{}]'
    new, old = [await look.enqueue(Patch(name="Ada"), BEFORE_SPRING) for _ in range(2)]
    expected = stored % (',"__unset__":["email"]', "[Europe/Berlin]")
    replace = f"UPDATE litestar_queues_jobs SET payload = '{stored % ('', '')}'"
    run_sql(url, f"{replace} WHERE id = {old.id} AND payload = '{expected}'")
    assert {job.id: job.result for job in await queue.run_due()} == {
        new.id: "['name'] Europe/Berlin",
        old.id: "['email', 'name'] UTC+01:00",
    }


@pytest.mark.parametrize(
    ("annotation", "value", "cause"),
    [
        (pydantic.PositiveInt, 0, "greater than 0"),
        (Annotated[str, pydantic.Field(max_length=3)], SECRET, "at most 3 characters"),
        (Basket, Basket([1, 0]), r"greater than 0.*\$\.counts\[1\]"),
        (pydantic.HttpUrl, SECRET, "not a valid HttpUrl"),
        (pydantic.AwareDatetime, datetime(2030, 1, 1), "timezone"),  # noqa: DTZ001
        (Annotated[list[Path | str], msgspec.Meta(min_length=1)], [], "length >= 1"),
        (IPv4Address, SECRET, "not a valid IPv4Address"),
        (ZoneInfo, SECRET, "not a valid ZoneInfo"),
        (UUID | int, SECRET, r"Expected `UUID \| int`, got `str`"),
        (Login, Login(password=SECRET), r"SecretStr.*\$\.password"),
        (Patch, Twin(name=SECRET), "Expected `Patch`, got `Twin`"),
        (Form, {"patches": [{"nme": SECRET}]}, "a field that Patch does not have.*nme"),
        (Tree, Tree(None, [Tree(SECRET, [])]), r"\$\.children\[0\]\.at"),
        (Tree, Tree(datetime(2030, 1, 1, tzinfo=tz.gettz("Europe/Berlin")), []), r"tzfile.*ZoneInfo.*\$\.at"),
        (dict[str, Any], {SECRET: [Created(1)]}, r"a Created cannot be stored.*\$\[\.\.\.\]\[0\]"),
        (Any, [Row(a=SECRET)], r"a Row cannot be stored.*with dict\(\).*\$\[0\]"),
        (Any, defaultdict(lambda: SECRET), r"a defaultdict cannot be stored.*with dict\(\)"),
        (Event, Event(colour="red", details={"a": Row()}), r"a Row cannot be stored.*\$\.details"),
        (deque[int], deque([1], maxlen=3), "maxlen is not stored"),
        (History, History.model_construct(last=deque([1], maxlen=3)), "maxlen is not stored"),
        (float, Decimal(1), "Expected `float`, got `Decimal`"),
        (date, datetime(2030, 1, 1, tzinfo=UTC), "Expected `date`, got `datetime`"),
        (Callable[[], None], print, "cannot be stored"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
async def test_what_cannot_arrive_is_refused_with_its_place_and_type_and_no_value(annotation, value, cause):
    async with QueueTester() as queue:
        with pytest.raises(PayloadError, match=f"'value' of 'echo'.*{cause}") as refusal:
            await echo_of(annotation).enqueue(value)
        assert await queue.enqueued() == []
    assert SECRET not in str(refusal.value)


@dataclass
class Invoice:
    net: int
    note: str = ""

    def __post_init__(self):
        self.gross, self.seen, self._locks = 2 * self.net, [], {"mail": threading.Lock()}


@dataclass(eq=False)
class Report:
    pages: int

    @cached_property
    def title(self):
        return f"{self.pages} pages"


@dataclass
class Folder:
    files: list[Created]

    def __post_init__(self):
        for each in self.files:
            each.folder = self


@dataclass
class Stamped:
    def __post_init__(self):
        self.stamp = uuid4()


@dataclass(unsafe_hash=True)
class Label:
    text: str


@attrs.define(slots=False)
class Loose:
    id: int


class Open(msgspec.Struct, dict=True):
    id: int


class Envelope(pydantic.BaseModel):
    content: Created | Invoice
    at: datetime | None = None


def having(value, **attributes):
    vars(value).update(attributes)
    return value


@pytest.mark.parametrize(
    ("annotation", "value", "cause"),
    [
        (Created, having(Created(1), extra=SECRET), "`Created.extra`"),
        (Loose, having(Loose(1), extra=SECRET), "`Loose.extra`"),
        (Open, having(Open(1), extra=SECRET), "`Open.extra`"),
        (Report, having(Report(1), extra=SECRET), "`Report.extra`"),
        (Report, having(Report(1), title=SECRET), "`Report.title`"),
        (Patch, having(Patch(), _extra=SECRET), "`Patch._extra`"),
        (Box[int], having(Box(1), extra=SECRET), "`Box.extra`"),
        (Deleted, having(Purged(1, BEFORE_SPRING), extra=None), "`Purged.extra`"),
        (Tree, Tree(None, [having(Tree(None, []), extra=SECRET)]), r"`Tree.extra`.*\$\.children\[0\]"),
        (dict[UUID, Created | None], {str(AN_ID): having(Created(1), extra=1)}, r"`Created.extra`.*\$\[\.\.\.\]"),
        (set[Label], {Label("a"), having(Label(SECRET), extra=SECRET)}, "`Label.extra`"),
        (Folder, {"files": [having(Created(1), extra=SECRET)]}, "`Created.extra`"),
        (Envelope, Envelope(content=having(Created(1), extra=SECRET)), r"`Created.extra`.*\$\.content"),
        (Invoice, having(Invoice(1), gross=3), "`Invoice.gross`"),
        (Invoice, having(Invoice(1), seen=[SECRET]), "`Invoice.seen`"),
        (Invoice, having(Invoice(1), _locks=None), "`Invoice._locks`"),
        (Stamped, Stamped(), "`Stamped.stamp`"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
async def test_an_attribute_that_would_be_lost_is_refused(annotation, value, cause):
    echo = echo_of(annotation)
    async with QueueTester() as queue:
        for enqueue in (lambda: echo.enqueue(value), lambda: queue.service.enqueue_many(echo, [(value,)])):
            with pytest.raises(PayloadError, match=f"'value' of 'echo'.*{cause}") as refusal:
                await enqueue()
            assert "declare it as a field" in str(refusal.value)
            assert SECRET not in str(refusal.value)
        assert await queue.enqueued() == []


async def test_attributes_that_the_worker_makes_again_are_no_obstacle():
    @task
    async def look(invoices: list[Invoice], report: Report, box: Box[int], folder: Folder, sent: Envelope) -> Invoice:
        assert (report.pages, box.content, sent.content.gross, report.title) == (1, 2, 8, "1 pages")
        assert folder.files[0].folder is folder
        return invoices[0]

    report = Report(1)
    assert report.title
    async with QueueTester() as queue:
        for at in (None, BEFORE_SPRING):
            await look.enqueue(
                [Invoice(3)], report, Box[int](2), Folder([Created(1)]), Envelope(content=Invoice(4), at=at)
            )
        assert [job.error or job.result.gross for job in await queue.run_due()] == [6, 6]


async def test_no_result_step_or_signal_loses_an_attribute_in_silence():
    value = having(Created(1), extra=SECRET)

    @step
    async def make() -> Created:
        return value

    @task
    async def flow() -> None:
        await make()

    async with QueueTester() as queue:
        given, flowed = await giving(value, Created, "give").enqueue(), await flow.enqueue()
        with pytest.raises(PayloadError, match=r"signal 'news'.*`Created.extra`"):
            await queue.service.send_signal(flowed.id, "news", [value])
        await queue.run_due()
        await given.refresh(), await flowed.refresh()
    assert (given.status, flowed.status) == ("completed", "failed")
    assert "`Created.extra`" in flowed.record.error
    with pytest.raises(PayloadError, match=r"not kept.*`Created.extra`"):
        _ = given.result


def giving(value, annotation, name):
    def give() -> annotation:
        return value

    return task(name, retries=3)(give)


async def test_a_loosely_typed_result_is_kept_as_its_nearest_json(queue):
    noon, text = datetime(2030, 1, 1, 12, tzinfo=UTC), "2030-01-01T12:00:00Z"
    cases = [
        ((True, None), Any, [True, None]),
        ({"at": noon, "id": AN_ID}, dict[str, Any], {"at": text, "id": str(AN_ID)}),
        ({1: "one"}, Any, {"1": "one"}),
        ({1: "one"}, dict, {"1": "one"}),
        ([Created(1), Patch(name="Ada")], list, [{"id": 1}, {"name": "Ada", "email": None}]),
        (Reply((1, noon)), Reply, Reply([1, text])),
        ((BEFORE_SPRING, {1}), tuple[datetime, Any], (BEFORE_SPRING, [1])),
        (Box((1, noon)), Box, Box([1, text])),
        ({1: (Colour.RED,), "1": 2}, Any, {1: ["red"], "1": 2}),
        ({"ratio": (float("inf"), Reply(float("nan")))}, dict, {"ratio": [float("inf"), {"body": float("nan")}]}),
        ({(1, 2): 3, None: 4}, Any, {(1, 2): 3, None: 4}),
        ({None: 1, True: 2}, Any, {None: 1, True: 2}),
        ("seven", int, "seven"),
        ((1, 2), None, [1, 2]),
    ]
    for place, (value, annotation, _) in enumerate(cases):
        await giving(value, annotation, f"give {place}").enqueue()
    jobs = sorted(await queue.run_due(), key=lambda job: job.id)
    assert [(job.status, repr(job.result)) for job in jobs] == [("completed", repr(kept)) for *_, kept in cases]
    assert all(json.loads(json.dumps(job.to_dict()))["result"] == job.summary()["result"] for job in jobs)


async def test_a_result_that_cannot_be_kept_completes_is_logged_and_raises_when_read(queue, caplog):
    endless = []
    endless.append(endless)
    cases = [(object(), Any), (endless, Any), ("\ud800", str), ("x" * 2**24, str), (Login(password=SECRET), Login)]
    for place, case in enumerate(cases):
        await giving(*case, f"give {place}").enqueue()
    jobs = await queue.run_due()
    assert [(job.status, job.retry_count, job.summary()["result"]) for job in jobs] == 5 * [("completed", 0, None)]
    for job in jobs:
        with pytest.raises(PayloadError, match=f"completed, but its result was not kept.*{job.task_name}"):
            _ = job.result
        assert "not kept" in job.to_dict()["result"]
    assert caplog.text.count("its result was not kept") == 5
    assert SECRET not in caplog.text
