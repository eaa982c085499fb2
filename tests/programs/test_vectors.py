"""`truestep vectors`: its intervals are the suite's, and a C program can use them."""

import json
import os
import subprocess
from fractions import Fraction

import gmpy2
import numpy as np
import protocol_reader as reader
import pytest
from program_support import FAULTS, command, compiled

import truestep
from truestep.core.formats import NAMED_FORMATS
from truestep.suite.programs.protocol import allowed_ends, nearest


def written(folder, arguments):
    assert command(f"vectors {arguments} --out {folder / 'cases.jsonl'}") == 0
    return folder / "cases.jsonl"


def cases_in(path):
    header, *cases = map(json.loads, path.read_text("ascii").splitlines())
    assert (header["vectors"], header["protocol"], header["cases"]) == (1, 1, len(cases))
    return cases


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return written(tmp_path_factory.mktemp("vectors"), "--rule adamw --op softmax --dtype float32")


def self_check(path, *flags):
    return subprocess.run([compiled(*flags), path], capture_output=True, text=True)


def test_the_c_example_checks_itself(file):
    done = self_check(file)
    assert done.returncode == 0
    assert done.stdout.startswith("0 of") and done.stdout.endswith("; 0 cases skipped\n")
    assert file.stat().st_size < 2**20


@pytest.mark.parametrize("kind", ["step", "op", "vjp"])
def test_the_c_example_finds_its_planted_faults(kind, file, tmp_path):
    lines = [x for x in file.read_text().splitlines() if f'"kind":"{kind}"' in x]
    part = tmp_path / "part.jsonl"
    part.write_text("\r\n".join([f'{{"vectors":1,"cases":{len(lines)}}}', *lines, "", ""]))
    assert (self_check(part).returncode, self_check(part, *FAULTS).returncode) == (0, 1)


@pytest.mark.parametrize("kept", [0, 50, 5000, -20])
def test_the_c_example_refuses_a_file_that_was_cut_short(kept, file, tmp_path):
    (tmp_path / "cut.jsonl").write_bytes(file.read_bytes()[:kept])
    assert self_check(tmp_path / "cut.jsonl").returncode == 2


def part_of(case, part):
    given = reader.under(case, f"{part}.")
    return {key: reader.decode(x, reader.format_of(case, key)) for key, x in given.items()}


def fails(case, answer, **arguments):
    arguments |= reader.options_of(case)
    if case["kind"] == "step":
        param, grad, state = reader.step_of(case)
        new = {x: y for x, y in reader.under(answer, "state.").items() if x not in reader.NUMBERS}
        old = state if state["step"] else None
        report = truestep.check_step(
            case["rule"], param, grad, old, answer["param"], new, **arguments
        )
    elif case["kind"] == "op":
        inputs, output = reader.inputs_of(case), answer["output"].reshape(case["shape.output"])
        report = truestep.check_op(case["op"], list(inputs.values()), output, **arguments)
    else:
        (input,) = reader.inputs_of(case).values()
        cotangent = reader.array(case, "cotangent", case["shape.output"])
        gradient = answer["grad_input"].reshape(input.shape)
        report = truestep.check_vjp(case["op"], [input], cotangent, [gradient], **arguments)
    return report.verdict == "fail"


def assert_ends_are_the_suites(cases, **arguments):
    """Each end conforms and the next number out fails, at one element of each case."""
    rng, tried = np.random.default_rng(0), 0
    # A result that has every element at an end is far outside the noise.
    arguments["profile"] = f"{arguments.get('profile', 'default')},noise=false"
    for case in cases:
        decided = reader.under(case, "decided.")
        places = [(x, at) for x, y in decided.items() for at in np.flatnonzero(y)]
        places = [each for each in places if reader.format_of(case, each[0]) == case["format"]]
        for part, outward in (("low", -np.inf), ("high", np.inf)) if places else ():
            answer = part_of(case, part)
            for key, each in answer.items():
                each[np.logical_not(decided[key])] = np.nan
            assert not fails(case, answer, **arguments)
            key, at = places[rng.integers(len(places))]
            answer[key][at] = np.nextafter(answer[key][at], answer[key].dtype.type(outward))
            assert fails(case, answer, **arguments)
            tried += 1
    assert tried > len(cases)


def test_the_intervals_agree_with_the_direct_checks_one_ulp_either_side(file):
    cases = [each for each in cases_in(file) if len(str(each)) < 4000]
    partly = [x for x in cases if any(0 in y for y in reader.under(x, "decided.").values())]
    assert {each["kind"] for each in partly} == {"step", "op", "vjp"}
    assert_ends_are_the_suites(cases[::16] + partly[::6])


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("rule", "dtype", "profile"),
    [("schedule_free_sgd", "float16", "strict"), ("adagrad@keras", "bfloat16", "default")],
)
def test_other_rules_formats_and_profiles(rule, dtype, profile, tmp_path):
    arguments = f"--rule {rule} --dtype {dtype} --profile {profile} --set weight_decay=1/4"
    cases = cases_in(written(tmp_path, arguments))
    assert {reader.options_of(each)["weight_decay"] for each in cases} == {0.25}
    assert max(each["state.step"] for each in cases) > 2**23
    for case in cases[::8]:
        low, true, high = (part_of(case, each) for each in ("low", "true", "high"))
        for key, values in reader.answer(case).items():
            got = np.array(values, float).ravel().astype(true[key].dtype)
            inside = [(low[key] <= each) & (each <= high[key]) for each in (got, true[key])]
            assert np.all(inside, where=np.array(case[f"decided.{key}"], bool))
    assert_ends_are_the_suites(cases[::24], profile=profile)


@pytest.mark.parametrize("name", ["float4_e2m1fn", "float8_e4m3fn", "float8_e5m2fnuz"])
def test_rounding_inward_at_and_between_all_numbers_of_a_format(name):
    format = NAMED_FORMATS[name]
    count = 2 ** (1 + format.exponent_bits + format.fraction_bits)
    every = np.arange(count, dtype=np.uint8).view(format.dtype).astype(float)
    numbers = np.unique(every[np.isfinite(every)])
    with gmpy2.context(precision=192):
        exact = np.array([gmpy2.mpfr(each) for each in numbers])
        hair, middles = gmpy2.mpfr(Fraction(1, 2**150)), (exact[:-1] + exact[1:]) / 2
        above, below = exact[:-1] + hair, exact[1:] - hair
    low, high = (each.astype(float) for each in allowed_ends(exact, exact, format))
    assert low.tolist() == high.tolist() == numbers.tolist()
    low, high = (each.astype(float) for each in allowed_ends(above, below, format))
    assert (low.tolist(), high.tolist()) == (numbers[1:].tolist(), numbers[:-1].tolist())
    assert np.array_equal(nearest(middles, format), middles.astype(float).astype(format.dtype))


def test_one_seed_gives_one_file_and_a_link_is_kept(tmp_path):
    (tmp_path / "cases.jsonl").symlink_to("real")
    arguments = "--rule sgd --set momentum=0 --dtype float8_e5m2 --seed"
    first, again, other = (written(tmp_path, f"{arguments} {x}").read_bytes() for x in (1, 1, 2))
    assert first == again
    assert first.splitlines()[1:] != other.splitlines()[1:]
    assert (tmp_path / "real").read_bytes() == other
    assert sorted(os.listdir(tmp_path)) == ["cases.jsonl", "real"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--out old", "--rule or --op"),
        ("--out old --rule adamm", "did you mean 'adam'"),
        ("--out old --rule sgd --set dim=1", "unknown option 'dim'"),
        ("--out old --rule sgd --set lr=-1", "lr must be at least 0"),
        ("--out old --rule sgd --set nesterov=true --set momentum=0", "nesterov needs"),
        ("--out old --op softmax --set dim=x", "dim must be an integer"),
        ("--out old --rule sgd --dtype binary128", "no array dtype"),
        ("--out old --rule sgd --seed -1", "the seed must be"),
        ("--out old --rule sgd --profile tight", "tight"),
        ("--out old --rule sgd --profile rounding=kahan", "cannot judge Kahan"),
        ("--out absent/new --rule sgd", "does not exist"),
        ("--out mine.c --rule sgd", "is not JSON"),
        ("--out . --rule sgd", "it is a folder"),
        ("--out pipe --rule sgd", "not a regular file"),
        ("--rule sgd", "--out"),
    ],
)
def test_a_wrong_call_gets_one_line_and_changes_nothing(
    arguments, words, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old").write_text("{}")
    (tmp_path / "mine.c").write_text("int")
    os.mkfifo("pipe")
    assert command(f"vectors {arguments}") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
    assert sorted(os.listdir()) == ["mine.c", "old", "pipe"]
    assert [(tmp_path / each).read_text() for each in ("old", "mine.c")] == ["{}", "int"]
