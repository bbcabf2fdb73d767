"""Runs suites: builds each problem once, then checks and times every kernel on it."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import product

import torch

import thrud
from thrud._core.arguments import forced_platform
from thrud._files.reading import with_type
from thrud.tools.bench.attention.cases import Case, Mask
from thrud.tools.bench.attention.contestant import Caches, bytes_read
from thrud.tools.bench.attention.peers import PEERS, PeerCaches, Settings, installed_peers
from thrud.tools.bench.attention.problem import Arena, Attend, Problem
from thrud.tools.bench.attention.results import PLAIN_READ, Measurement, Results
from thrud.tools.bench.attention.suites import SHORT_CASE, SUITES, Options, Variant
from thrud.tools.common.clocks import Clock, GraphClock, HostClock, WallClock
from thrud.tools.common.devices import choose_device, set_threads
from thrud.tools.common.linear_workload import read_call
from thrud.tools.common.machine import describe_machine

_TOLERANCE = 0.01
_FINALISTS = 2  # A peer's best settings by rough time, which are then timed as Thrud is.

_Rivals = dict[Case, Callable[[], Attend]]  # What prepares the CPU's peer, at its best setting.


class _DeviceLostError(Exception):
    """After a fault inside a kernel, CUDA refuses all further work in the process."""


class Session:
    def __init__(self, options: Options) -> None:
        self._options, self._device = options, choose_device(options.device)
        self._gpu = self._device.type == "cuda"
        self._peers = installed_peers(self._device) if options.peers else []

    def run(self, suites: Sequence[str], progress: Callable[[Results], None] | None) -> Results:
        plans = {suite: self._plan(suite) for suite in suites}  # Refuses bad options at once.
        with self._configured():
            self._arena = Arena(self._device)
            # On the CPU, Thrud and its peer take turns, so both caches are in memory at once.
            self._peer_arena = self._arena if self._gpu else Arena(self._device)
            self._clock: Clock = GraphClock() if self._gpu else WallClock()
            shared = {
                n: getattr(self._options, n) for n in ("batch_invariant", "append", "platform")
            }
            self._results = Results(
                describe_machine(self._device) | shared | {"peers": self._peers}
            )
            try:
                if "cliffs" in plans:
                    with self._reporting([Measurement("cliffs", SHORT_CASE, "", "set-up")]):
                        self._measure_rates()
                for suite, groups in plans.items():
                    for cases in groups:
                        self._measure_group(suite, cases)
                        if progress:
                            progress(self._results)
            except _DeviceLostError as error:
                self._results.stopped = str(error)
        return self._results

    def _plan(self, suite: str) -> list[list[Case]]:
        """The suite's cases, in groups that can share a cache."""
        if suite not in SUITES:
            raise ValueError(f"suite {suite!r} is not known ({', '.join(SUITES)})")
        groups = defaultdict(list)
        for case in dict.fromkeys(SUITES[suite].cases(self._options, self._gpu)):
            shape = case.page_size, case.heads.kv_heads, case.heads.head_dim
            for format in self._options.formats:
                thrud.page_bytes(format, *shape, v_head_dim=case.heads.v_head_dim)
            groups[shape, case.heads.value_dim, case.lengths].append(case)
        return list(groups.values())

    @contextlib.contextmanager
    def _configured(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(forced_platform(self._options.platform))
            # Refuses a platform that the device cannot run.
            thrud.kernel_name(format="fp6", device=self._device, **SHORT_CASE.heads._asdict())
            if self._gpu:
                stack.enter_context(torch.cuda.device(self._device))
            if self._options.threads is not None:
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                set_threads(self._options.threads)
            yield

    def _measure_rates(self) -> None:
        size, side = (1 << 30, 4096) if self._gpu else (1 << 28, 1024)
        copies = self._arena.copies(size).fill_(1)
        self._results.read_bytes_per_us = size / self._clock.time(read_call(list(copies)))
        dtype = torch.bfloat16 if self._gpu else torch.float32
        a, b, product = torch.randn(3, side, side, dtype=dtype, device=self._device)
        us = self._clock.time(lambda _: torch.matmul(a, b.T, out=product))
        self._results.matmul_flops_per_us = 2 * side**3 / us

    def _measure_group(self, suite: str, cases: list[Case]) -> None:
        formats = list(dict.fromkeys(self._options.formats))
        with self._reporting(Measurement(suite, case, "", "set-up") for case in cases):
            problem = Problem(cases[0], self._device, self._arena)
            peer_formats = dict.fromkeys(SUITES[suite].peer_format(f, self._gpu) for f in formats)
            rivals = {} if self._gpu else self._measure_peers(suite, cases, peer_formats, problem)
            for format in formats:
                with self._reporting(Measurement(suite, case, format, "thrud") for case in cases):
                    self._measure_thrud(suite, cases, format, problem, rivals)
            if self._gpu:  # Last, because a peer's fault may leave the GPU unusable.
                self._measure_peers(suite, cases, peer_formats, problem)

    def _measure_thrud(
        self, suite: str, cases: list[Case], format: str, problem: Problem, rivals: _Rivals
    ) -> None:
        caches = Caches(problem, cases, format, [x.mask for x in SUITES[suite].variants])
        clock = HostClock(self._gpu) if SUITES[suite].host_time else self._clock
        reads: dict[int, float] = {}
        for case in cases:
            size = bytes_read(case, format)
            for variant in map(self._with_options, SUITES[suite].variants):
                row = Measurement(suite, case, format, variant.name, bytes=size)
                with self._reporting([row]):
                    row.setting = caches.kernel_name(case, variant)
                    attend = caches.attend(case, variant)
                    row.error = _checked(problem, row, attend, _TOLERANCE, variant.mask)
                    if case in rivals:
                        row.us, row.peer_us = WallClock().time_in_turn([attend, rivals[case]()])
                    else:
                        row.us = clock.time(attend)
                    self._results.measurements.append(row)
            if SUITES[suite].read:
                if size not in reads:
                    reads[size] = clock.time(read_call(list(caches.copies[:, :size])))
                row = Measurement(suite, case, format, PLAIN_READ, reads[size], bytes=size)
                self._results.measurements.append(row)

    def _with_options(self, variant: Variant) -> Variant:
        return variant._replace(
            batch_invariant=variant.batch_invariant or self._options.batch_invariant,
            append=variant.append or self._options.append,
        )

    def _measure_peers(
        self, suite: str, cases: list[Case], formats: Iterable[str], problem: Problem
    ) -> _Rivals:
        if cases[0].heads.value_dim != cases[0].heads.head_dim:
            return {}  # The peers are set up for keys and values of one width.
        wanted = SUITES[suite].peers
        names = [name for name in self._peers if name in wanted or (wanted and not self._gpu)]
        rivals = {}
        for format in formats if names else ():
            caches = PeerCaches(problem, format, self._peer_arena)
            problem.expect(cases, format, caches.k, caches.v)
            able = [name for name in names if format in PEERS[name].tolerances]
            for case, name in product(cases, able):
                row = Measurement(suite, case, format, name, bytes=bytes_read(case, format))
                with self._reporting([row]):
                    settings = PEERS[name].settings(caches, case)
                    if settings:
                        self._tune(row, caches, settings)
                        if not self._gpu:
                            rivals[case] = settings[row.setting]
        return rivals

    def _tune(self, row: Measurement, caches: PeerCaches, settings: Settings) -> None:
        """Records a peer at the fastest of its settings that give the right result."""
        peer = PEERS[row.kernel]
        check = partial(_checked, caches.problem, row, tolerance=peer.tolerances[row.format])
        rough = {}
        for name, prepare in settings.items():
            try:
                check(attend := prepare())
                row.tried[name] = rough[name] = self._clock.time(attend, rough=True)
            except Exception as error:
                row.tried[name] = with_type(error)
                self._require_device(row)
        if not rough:
            raise RuntimeError(f"no setting works; the first: {next(iter(row.tried.values()))}")
        for name in sorted(rough, key=rough.__getitem__)[:_FINALISTS]:
            deviation = check(attend := settings[name]())
            us = self._clock.time(attend)
            if row.us is None or us < row.us:
                row.us, row.error, row.setting = us, deviation, name
        self._results.measurements.append(row)

    @contextlib.contextmanager
    def _reporting(self, rows: Iterable[Measurement]) -> Iterator[None]:
        """Records an exception as the failure of these rows, so that the run can go on."""
        try:
            yield
        except _DeviceLostError:
            raise
        except Exception as error:
            for row in rows:
                row.us, row.failure = None, with_type(error)
                self._results.measurements.append(row)
            self._require_device(row)

    def _require_device(self, row: Measurement) -> None:
        try:
            if self._gpu:
                torch.cuda.synchronize()
        except RuntimeError as error:
            raise _DeviceLostError(
                f"{row.kernel} {row.format} at {row.case} left the GPU unusable: {with_type(error)}"
            ) from None


def _checked(
    problem: Problem, row: Measurement, attend: Attend, tolerance: float, mask: Mask = ""
) -> float:
    error = problem.error(row.case, row.format, attend(0), mask)
    if error > tolerance:
        raise ArithmeticError(f"wrong result: a request is {error:.2%} off, over {tolerance:.0%}")
    return error
