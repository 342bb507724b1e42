"""Mutate valid inputs. Each must give a result or a BetahatError, soon and in little memory.

python -m tests.fuzzing formulas|arff|models SECONDS
"""

import json
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from functools import cache
from pathlib import Path

import betahat as bh
from betahat.results.storage import checksum
from tests.support import CARS, ROOT, sample

DATA = sample(40)
WORDS = [
    "x",
    "z",
    "g",
    "h",
    "y",
    "w",
    "firm",
    ".",
    "0",
    "1",
    "2",
    "-1",
    "0.5",
    "1e308",
    "1e-320",
    "99999999999",
    "pi",
    "inf",
    "True",
    "'a'",
    '"b"',
    "`x`",
    "`",
    "'",
    "(",
    ")",
    "[",
    "]",
    ",",
    "+",
    "-",
    "*",
    "/",
    ":",
    "^",
    "**",
    "%",
    "~",
    "=",
    "==",
    "<",
    "&",
    "|",
    "!",
    "in",
    "not",
    "I(",
    "C(",
    "log(",
    "exp(",
    "poly(",
    "bs(",
    "ns(",
    "cut(",
    "lump(",
    "rbf(",
    "hinge(",
    "fourier(",
    "scale(",
    "center(",
    "clip(",
    "ifelse(",
    "offset(",
    "cbind(",
    "is_missing(",
    "ordered_binary(",
    "_features(",
    "df=",
    "degree=",
    "knots=",
    "period=",
    "quantiles=",
    "base=",
    "n=",
    "Sum",
    "é",
    "\\",
    "\x00",
    "\n",
]
FORMULAS = [
    "y ~ x * g + log ( w ) - 1",
    "y + z ~ poly ( x , 3 ) + C ( firm , Sum ) : z + offset ( w )",
    "y ~ bs ( x , df= 5 ) + ns ( z , knots= [ 2 , 3 ] ) + cut ( w , quantiles= 3 ) + lump ( h , "
    "n= 2 )",
    "I ( y > 0 ) ~ ( x + z + g ) ^ 2 + ifelse ( g in ( 'a' , 'b' ) & ! x < 0 , 1 , z ) + .",
    "y ~ fourier ( x , 2 , period= 3 ) + rbf ( z , 4 ) + hinge ( x , 0 ) + ordered_binary ( h )",
    "y = a * exp ( - k * x ) + c / ( 1 + z ^ 2 )",
    "x = 2 * z , Intercept = 0",
]
ARFFS = [
    b"% note\n@relation 'a b'\n@attribute x numeric\n@attribute 'g h' {a,'b,c',\"d\"}\n"
    b"@attribute s string\n@attribute d date 'yyyy-MM-dd HH:mm'\n@data\n"
    b"1.5,a,'it\\'s','2020-01-02 03:04'\n?,'b,c',?,?,{2}\n",
    b"@RELATION r\r\n@ATTRIBUTE x REAL\r\n@ATTRIBUTE y INTEGER\r\n@ATTRIBUTE g {0,1}\r\n"
    b"@DATA\r\n{0 1,2 1}\r\n{},{0.5}\r\n{1 3}\r\n",
]
BYTES = [
    *(bytes([b]) for b in b"{},'\"\\%?@ \t\n\r\0\xff-.e9"),
    b"@attribute ",
    b"@data\n",
    b"relational",
    b"date ",
    b"99999999999999999999",
    b"1e999",
]
VALUES = [
    None,
    True,
    0,
    -1,
    1,
    2,
    10**9,
    10**30,
    0.5,
    1e308,
    "",
    "x",
    "log(",
    [],
    [[]],
    [10**9],
    {},
    {"$float": "nan"},
    {"$array": "int64", "shape": [1], "values": [7]},
]


def mutated(items, pool, dice):
    items = list(items)
    for _ in range(dice.choice([1, 1, 2, 3, 8])):
        at = dice.randrange(len(items) + 1)
        new = dice.choice(
            [
                [],
                [dice.choice(pool)],
                [dice.choice(pool)],
                items[at : at + 4] * dice.choice([2, 3, 200]),
            ]
        )
        items[at : at + dice.choice([0, 1, 1, 3])] = new
    return items


@cache
def some_fit():
    return bh.ols("y ~ x + z", DATA)


def formulas(dice, folder):
    text = " ".join(mutated((seed := dice.choice(FORMULAS)).split(), WORDS, dice))
    yield text
    if "~" in seed:
        bh.ols(text, DATA).augment()
    elif seed.startswith("y"):
        bh.curve(text, DATA, start={"a": 1, "k": 1, "c": 1}, max_iterations=5)
    else:
        dice.choice(
            [some_fit().test, some_fit().derive, lambda own: bh.ols("y ~ x", DATA, where=own)]
        )(text)


def arff(dice, folder):
    content = b"".join(mutated((bytes([b]) for b in dice.choice(ARFFS)), BYTES, dice))
    (folder / "d.arff").write_bytes(content)
    yield content
    bh.read(folder / "d.arff")


@cache
def saved():
    return [
        path.read_text() for path in sorted((ROOT / "tests" / "saved").glob("version*/*.json"))
    ], bh.read(CARS)[10:14]


def models(dice, folder):
    """The checksum is put right, so that the damage gets past it."""
    document, trail = json.loads(dice.choice(saved()[0])), []
    holder = document["model"]
    while True:
        trail.append(
            key := dice.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        )
        if not (isinstance(holder[key], dict | list) and holder[key] and dice.random() < 0.85):
            break
        holder = holder[key]
    holder[key] = value = dice.choice(VALUES)
    if dice.random() < 0.15:
        del holder[key]
    document["checksum"] = checksum(document["model"])
    (folder / "m.json").write_text(json.dumps(document))
    yield document["model"].get("title"), trail, value
    fit = bh.load(folder / "m.json")
    str(fit), fit.terms, fit.augment(saved()[1])


def attempt(target, seed, folder):
    """A description of the input and of what went wrong, or None."""
    steps = target(random.Random(seed), folder)
    given = next(steps)
    try:
        with warnings.catch_warnings(action="ignore"):
            next(steps, None)
    except bh.BetahatError:
        return None
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return (
            f"{Path(place.filename).name}:{place.lineno} {error!r:.100} at seed {seed}: "
            f"{given!r:.300}"
        )
    return None


def main(name, seconds):
    def hang(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, hang)
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    end, seed, seen = time.monotonic() + float(seconds), 0, set()
    with tempfile.TemporaryDirectory() as folder:
        while time.monotonic() < end:
            signal.alarm(20)
            if (found := attempt(globals()[name], seed, Path(folder))) and found.split()[
                0
            ] not in seen:
                seen.add(found.split()[0])
                print(found, flush=True)
            seed += 1
    print(f"{name}: {seed:,} inputs, {len(seen)} kinds of failure")
    return bool(seen)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
