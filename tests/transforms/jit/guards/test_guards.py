"""Whatever a compiled function reads from outside, it gives the uncompiled answer after a change.

Each case is a small program that defines `f(x)`, and a statement that changes what `f` gives.
"""

import sys
import textwrap
import threading
import types

import numpy as np
import pytest

import singe

PRELUDE = """
import argparse, array, collections, contextlib, contextvars, copy, dataclasses, enum, functools
import itertools, json, operator, os, threading, types, weakref
import numpy as np
import singe
from singe import nn

class Box:
    def __init__(self, **fields):
        vars(self).update(fields)
"""


def run(source):
    scope = {"__name__": "example"}
    exec(PRELUDE + textwrap.dedent(source), scope)
    return scope


def reading(setup, expression, change):
    return pytest.param(f"{setup}\nf = lambda x: x * ({expression})", change, id=expression)


def program(name, source, change):
    return pytest.param(source, change, id=name)


BOX, NEW_K = "c = Box(k=2)", "c.k = 3"
BOXES, NEW_LAST = "cs = [Box(k=1), Box(k=2)]", "cs[1].k = 3"
LOGGER = "import logging; log = logging.Logger('example', 10)"
VALUES = [
    reading("a = np.ma.array([1.0, 2.0], mask=[0, 0])", "float(a.sum())", "a[0] = np.ma.masked"),
    reading("a = np.ma.array([1.0, 2.0])", "float(a.filled(0)[0])", "a[0] = np.ma.masked"),
    reading("p = np.polynomial.Polynomial([1.0, 2.0])", "float(p(1))", "p.coef[0] = 7"),
    reading("q = np.poly1d([1.0, 2.0])", "float(q(1))", "q.coeffs[0] = 7"),
    reading("class F(float): pass\nf1 = F(1); f1.k = 2", "f1.k", "f1.k = 3"),
    reading("class S(str): pass\ns = S('a'); s.k = 2", "s.k", "s.k = 3"),
    reading("class T(collections.namedtuple('T', 'a')): pass\nt = T(1); t.k = 2", "t.k", "t.k = 3"),
    reading(LOGGER, "log.getEffectiveLevel()", "log.setLevel(30)"),
    program(
        "a class field that an inherited forward reads",
        """
        class Leaky(nn.LeakyReLU):
            negative_slope = 0.5
            def __init__(self): pass
        m = Leaky()
        f = lambda x: m(-x)
        """,
        "Leaky.negative_slope = 0.25",
    ),
    reading("k = 2", "k", "k = 3"),
    reading("k = 0.0", "1 / singe.tensor(k)", "k = -0.0"),
    reading("k = 2", "globals()['k']", "k = 3"),
    reading("k = 2", "eval('k')", "k = 3"),
    reading("", "abs(-2)", "abs = lambda _: 3"),
    reading("c = argparse.Namespace(k=2)", "c.k", NEW_K),
    reading("c = types.SimpleNamespace(k=2)", "c == types.SimpleNamespace(k=2)", NEW_K),
    reading("c = Box(inner=Box(k=2))", "c.inner.k", "c.inner.k = 3"),
    reading("c = Box(inner=Box(k=2))", "(c.inner).k + 0", "c.inner = Box(k=3)"),
    reading(BOX, "c.k + 0", "c.__dict__['k'] = 3"),
    reading(BOX, "c.k + 1", "c.__dict__ = {'k': 3}"),
    reading(BOX, "getattr(c, 'k')", NEW_K),
    reading(BOX, "getattr(c, 'K'.lower())", NEW_K),
    reading(BOX, "getattr(c, 'other', 2)", "c.other = 3"),
    reading(BOX, "1 + hasattr(c, 'k')", "del c.k"),
    reading(BOX, "vars(c)['k']", NEW_K),
    reading(BOX, "sum(c.__dict__.values())", NEW_K),
    reading(BOX, "operator.attrgetter('k')(c)", NEW_K),
    reading(BOX, "int('{0.k}'.format(c))", NEW_K),
    reading(BOX, "int(f'{c.k}')", NEW_K),
    reading(BOX, "copy.copy(c).k", NEW_K),
    reading(BOX, "copy.deepcopy(c).k", NEW_K),
    reading(BOX, "json.loads(json.dumps(vars(c)))['k']", NEW_K),
    reading(BOX, "(lambda k: k)(**vars(c))", NEW_K),
    reading(BOX, "(lambda *a: a[0].k)(c)", NEW_K),
    reading(BOX, "(lambda: c)().k", NEW_K),
    reading(BOX, "Box(held=c).held.k", NEW_K),
    reading(BOX, "{'a': c}['a'].k", NEW_K),
    reading(BOX, "[c][0].k", NEW_K),
    reading(BOX, "(c if x.ndim else None).k", NEW_K),
    reading(BOX, "(None or c).k", NEW_K),
    reading(BOX, "object.__getattribute__(c, 'k')", NEW_K),
    reading(BOX + "; r = weakref.ref(c)", "r().k", NEW_K),
    reading(BOX + "; p = weakref.proxy(c)", "p.k", NEW_K),
    reading(BOX + "; other = Box(k=2)", "1 + (c is other)", "other = c"),
    reading(BOX + "; cs = [Box(k=2)]", "1 + (c in cs)", "c = cs[0]"),
    reading(BOX + "; d = {c: 2, (e := Box(k=2)): 3}", "d[c]", "c = e"),
    reading(BOXES, "cs[-1].k", NEW_LAST),
    reading(BOXES, "cs[len(cs) - 1].k", NEW_LAST),
    reading(BOXES, "cs[1:][0].k", NEW_LAST),
    reading(BOXES, "sum(c.k for c in cs)", NEW_LAST),
    reading(BOXES, "sum([c.k for c in cs])", "cs.append(Box(k=1))"),
    reading(BOXES, "max(cs, key=lambda c: c.k).k", NEW_LAST),
    reading(BOXES, "next(reversed(cs)).k", NEW_LAST),
    reading(BOXES, "sum(map(operator.attrgetter('k'), cs))", NEW_LAST),
    reading(BOXES, "sum(map(getattr, cs, 'kk'))", NEW_LAST),
    reading(BOXES, "vars(next(reversed(cs)))['k']", NEW_LAST),
    reading(BOXES, "getattr(next(reversed(cs)), 'K'.lower())", NEW_LAST),
    reading("d = {'k': 2}", "d['k']", "d['k'] = 3"),
    reading("d = {'k': 2}", "d.get('k')", "d.update(k=3)"),
    reading("d = {}", "d.get('k', 2)", "d['k'] = 3"),
    reading("d = {}", "1 + ('k' in d)", "d['k'] = 3"),
    reading("d = {}", "2 if d else 1", "d['k'] = 3"),
    reading("d = {'k': 2}", "{**d}['k']", "d['k'] = 3"),
    reading("d = {'k': 2}", "dict(d)['k']", "d['k'] = 3"),
    reading("d = {'k': 2}", "int('%(k)d' % d)", "d['k'] = 3"),
    reading("d = {'k': [2]}", "sum(v[0] for v in d.values())", "d['k'][0] = 3"),
    reading("d = {(1, 2): 2}", "d[1, 2]", "d[1, 2] = 3"),
    reading("d = {'k': 2}; view = d.values()", "sum(view)", "d['k'] = 3"),
    reading("d = {'k': 2}; get = d.get", "get('k')", "d['k'] = 3"),
    reading("d = {'k': 2}; p = types.MappingProxyType(d)", "p['k']", "d['k'] = 3"),
    reading(
        "d = collections.OrderedDict(a=2, b=3)", "next(iter(d.values()))", "d.move_to_end('a')"
    ),
    reading("u = collections.UserDict(k=2)", "u['k']", "u['k'] = 3"),
    reading("d = {}; m = collections.ChainMap(d, {'k': 2})", "m['k']", "d['k'] = 3"),
    reading("n = collections.Counter()", "1 + n['k']", "n['k'] += 1"),
    reading("s = [2]", "s[0]", "s[0] = 3"),
    reading("s = [2]", "s[-1]", "s.append(3)"),
    reading("s = [2]", "len(s)", "s.append(3)"),
    reading("s = [2]", "max(*s, 1)", "s[0] = 3"),
    reading("s = [2]", "[*s][0]", "s[0] = 3"),
    reading("s = [2]", "(s + [1])[0]", "s[0] = 3"),
    reading("s = [2]", "singe.tensor(s)", "s[0] = 3"),
    reading("s = [[2]]", "singe.tensor(s)[0]", "s[0][0] = 3"),
    reading("s = [2]", "float(np.mean(s))", "s[0] = 3"),
    reading("t = ([2],)", "t[0][0]", "t[0][0] = 3"),
    reading("t = collections.namedtuple('T', 'a')([2])", "t.a[0]", "t.a[0] = 3"),
    reading("q = collections.deque([2])", "sum(q)", "q.appendleft(3)"),
    reading("s = {2}", "1 + (3 in s)", "s.add(3)"),
    reading("s = {2}", "sum(s)", "s.add(3)"),
    reading("a = np.ones(2)", "singe.tensor(a)", "a[1] = 3"),
    reading("a = np.ones(2)", "float(a[1])", "a += 1"),
    reading("a = np.ones(2)", "float(a.sum())", "a[1] = 3"),
    reading("a = np.ones((3, 2))", "singe.tensor(a[1:][0] * 2)", "a[1, 1] = 3"),
    reading("a = np.ones((3, 2))", "singe.tensor(a.T[:, 0])", "a[0, 1] = 3"),
    reading("a = np.ones(2)", "a.shape[0] + len(a)", "a = np.ones(3)"),
    reading("a = np.array([[2], None], object)", "a.tolist()[0][0]", "a[0][0] = 3"),
    reading("b = bytearray([2])", "sum(b)", "b[0] = 3"),
    reading("b = array.array('d', [2])", "b[0]", "b[0] = 3"),
    reading("import ctypes; v = ctypes.c_double(2)", "v.value", "v.value = 3"),
    reading("import io; text = io.StringIO('2')", "int(text.getvalue())", "text.write('3')"),
    reading("import decimal; e = decimal.Decimal(2)", "float(e)", "e = decimal.Decimal(3)"),
    reading("here = threading.local(); here.k = 2", "here.k", "here.k = 3"),
    reading("v = contextvars.ContextVar('v', default=2)", "v.get()", "v.set(3)"),
    reading("os.environ['K'] = '2'", "int(os.environ['K'])", "os.environ['K'] = '3'"),
    reading("os.environ.pop('K', 0)", "int(os.getenv('K', 2))", "os.environ['K'] = '3'"),
    reading("m = types.ModuleType('m'); m.k = 2", "m.k", "m.k = 3"),
    reading("Box.k = 2", "Box.k", "Box.k = 3"),
    reading("Box.k = 2", "Box().k", "Box.k = 3"),
    reading("Box.k = 2; c = Box()", "type(c).k", "Box.k = 3"),
    reading("Box.k = 2; c = Box()", "c.k + 2", NEW_K),
    reading("Box.k = 2; Sub = type('Sub', (Box,), {}); c = Sub()", "c.k + 3", "Sub.k = 3"),
    reading("Box.k = 2; c = Box(); B = type('B', (), {'k': 3})", "c.k + 4", "c.__class__ = B"),
    reading("Box.get = lambda _: 2; c = Box()", "c.get()", "Box.get = lambda _: 3"),
    reading("Box.__call__ = lambda _: 2; c = Box()", "c()", "Box.__call__ = lambda _: 3"),
    reading("Box.__float__ = lambda c: c.k; c = Box(k=2.0)", "float(c)", "c.k = 3.0"),
    reading("Box.__rmul__ = lambda c, n: c.k; " + BOX, "1 * c", NEW_K),
    reading("Box.__getitem__ = lambda c, n: c.k; " + BOX, "c[0]", NEW_K),
    reading("Box.__len__ = lambda c: c.k; " + BOX, "len(c)", NEW_K),
    reading("Box.p = property(lambda c: c.k); " + BOX, "c.p", NEW_K),
    reading("Box.__getattr__ = lambda c, n: c.d[n]; c = Box(d={'z': 2})", "c.z", "c.d['z'] = 3"),
    reading("Box.of = classmethod(lambda cls: cls.k); Box.k = 2", "Box.of()", "Box.k = 3"),
    reading("S = type('S', (), {'__slots__': 'k'}); s = S(); s.k = 2", "s.k", "s.k = 3"),
    reading("E = enum.Enum('E', 'A B'); e = E.A", "e.value", "e = E.B"),
    reading("E = enum.Enum('E', 'A B'); e = E.A", "1 + (e is E.B)", "e = E.B"),
    reading(
        "D = dataclasses.make_dataclass('D', 'k'); d = D(2)", "dataclasses.astuple(d)[0]", "d.k = 3"
    ),
    reading("D = type('D', (dict,), {'__getattr__': dict.get}); d = D(k=2)", "d.k", "d['k'] = 3"),
    reading("g = lambda: 2", "g()", "g = lambda: 3"),
    reading("g = lambda: k; k = 2", "g() + 1", "k = 3"),
    reading("g = lambda: 2", "g() + 2", "g.__code__ = (lambda: 3).__code__"),
    reading("g = lambda k=2: k", "g() + 3", "g.__defaults__ = (3,)"),
    reading("g = lambda *, k=2: k", "g() + 4", "g.__kwdefaults__['k'] = 3"),
    reading("s = [2]; g = lambda s=s: s[0]", "g() + 5", "s[0] = 3"),
    reading("g = lambda: g.k; g.k = 2", "g() + 6", "g.k = 3"),
    reading("g = functools.partial(lambda k: k, k=2)", "g() + 7", "g.keywords['k'] = 3"),
    reading(BOX + "; g = functools.partial(lambda c: c.k, c)", "g() + 8", NEW_K),
    reading("g = functools.cache(lambda: Box(k=2)); g()", "g().k", "g().k = 3"),
    reading("k = 2; g = functools.cache(lambda: k); g()", "g() + 9", "k = 3; g.cache_clear()"),
    reading("k = 2; g = np.vectorize(lambda n: n * k)", "int(g(1))", "k = 3"),
    reading("k = 2; g = singe.jit(lambda x: x * k)", "g(x)", "k = 3"),
    program(
        "a closure variable of a helper",
        """
        def make():
            k = 2
            def change():
                nonlocal k
                k = 3
            return lambda: sum(k * n for n in (1, 2)), change
        helper, change = make()
        f = lambda x: x * helper()
        """,
        "change()",
    ),
    program(
        "an import inside the function",
        """
        import sys
        sys.modules["settings"] = settings = types.ModuleType("settings")
        settings.k = 2
        def f(x):
            from settings import k
            return x * k
        """,
        "settings.k = 3",
    ),
    program(
        "a base class through super",
        """
        class Base:
            k = 2
            def get(self):
                return 1
        class Sub(Base):
            def get(self):
                return super().get() * super().k
        c = Sub()
        f = lambda x: x * c.get()
        """,
        "Base.k = 3",
    ),
    program(
        "a descriptor and a hook",
        """
        class Field:
            def __get__(self, instance, owner):
                return instance.stored
        class Hooked(Box):
            k = Field()
            def __getattribute__(self, name):
                return super().__getattribute__(name)
        c = Hooked(stored=2)
        f = lambda x: x * c.k
        """,
        "c.stored = 3",
    ),
    program(
        "a generator, a context manager and a handler",
        """
        c = Box(k=2)
        @contextlib.contextmanager
        def setting():
            yield c
        def f(x):
            with setting() as found:
                try:
                    raise KeyError(found)
                except KeyError as error:
                    return x * error.args[0].k
        """,
        NEW_K,
    ),
    program(
        "a pattern",
        """
        c = Box(k=2)
        def f(x):
            match c:
                case Box(k=2):
                    return x
            return -x
        """,
        NEW_K,
    ),
    program(
        "a class made inside",
        """
        k = 2
        def f(x):
            class Inner:
                scale = k
            return x * Inner.scale
        """,
        "k = 3",
    ),
    program(
        "a value that goes through a list and an attribute",
        """
        c, stack = Box(k=2), []
        def f(x):
            stack.append(c.k)
            c.kept = stack.pop() + 1
            return x * c.kept
        """,
        NEW_K,
    ),
    program(
        "a division by zero that is caught",
        """
        k = 0
        def f(x):
            try:
                1 / k
            except ZeroDivisionError:
                return x
            return -x
        """,
        "k = 1",
    ),
    program(
        "a function with hundreds of names",
        "".join(f"k{n} = 1\n" for n in range(300))
        + f"f = lambda x: x * ({'+'.join(f'k{n}' for n in range(300))})",
        "k299 = 2",
    ),
    *(
        program(
            f"{what} in a forward",
            f"""
            k, c = 2, Box(k=2)
            class Net(nn.Module):
                k = 2
                def __init__(self):
                    self.c, self.seen = c, {{2}}
                def forward(self, x):
                    return x * ({expression})
            net = nn.Sequential(nn.Identity(), Net())
            f = lambda x: net(x)
            """,
            change,
        )
        for what, expression, change in [
            ("a global", "k", "k = 3"),
            ("a class's field", "self.k", "Net.k = 3"),
            ("an attribute's attribute", "self.c.k", NEW_K),
            ("a set", "sum(self.seen)", "net[1].seen.add(1)"),
            ("an unknown module's field", "next(iter([self])).c.k", NEW_K),
            ("another method", "1", "Net.forward = lambda self, x: -x"),
        ]
    ),
    program(
        "a config's mutable field",
        """
        import typing
        class Settings(singe.Config):
            held: typing.Any = None
        c = Box(k=2)
        settings = Settings(held=c)
        f = lambda x: x * settings.held.k
        """,
        NEW_K,
    ),
    program(
        "a custom gradient's pullback",
        """
        def make(c):
            return singe.custom_gradient(lambda x: (x, lambda grad: grad * c.k))
        c = Box(k=2)
        g = make(c)
        f = lambda x: singe.grad(g(y := x.require_grad()).sum(), y)
        """,
        NEW_K,
    ),
    program(
        "a rule and a schedule of the user's",
        """
        c = Box(k=2)
        class Rate(singe.optim.Schedule):
            def rate(self, step):
                return step * 0 + c.k
        net = nn.Linear(2, 1)
        optimizer = singe.optim.SGD(lr=Rate()).init(net)
        f = lambda x: optimizer.step(net, net(x).sum().backward())[0].bias
        """,
        NEW_K,
    ),
]


@pytest.fixture(autouse=True)
def _no_leftovers(monkeypatch):
    monkeypatch.setenv("K", "")
    monkeypatch.setitem(sys.modules, "settings", types.ModuleType("settings"))


@pytest.mark.parametrize(("source", "change"), VALUES)
def test_a_changed_value_picks_another_program(source, change):
    scope, x = run(source), singe.tensor([1.0, 2.0])
    compiled = singe.jit(scope["f"])
    before = [compiled(x).tolist() for _ in range(3)]
    assert before == [scope["f"](x).tolist()] * 3
    settled = compiled.compilations
    assert settled <= 2  # a library may fill a cache during the first trace
    exec(change, scope)
    after = scope["f"](x).tolist()
    assert after != before[0]
    assert [compiled(x).tolist() for _ in range(2)] == [after] * 2
    assert compiled.compilations <= settled + 2


def steady(name, source, between=""):
    return pytest.param(source, between, id=name)


def doing(setup, statement, between=""):
    source = f"{setup}\ndef f(x):\n    global n\n    {statement}\n    return x * 2"
    return steady(statement, source, between)


@pytest.mark.parametrize(
    ("source", "between"),
    [
        doing("n = 0", "n += 1"),
        doing("n = 0", "n = n + 1", "n = 7"),
        doing("n = 0", "old = n; n = old + len(x)"),
        doing("n = 0", "n += x.shape[0] if x.ndim else 1"),
        doing("n = 0; more = lambda n: n + 1", "n = more(n)"),
        doing("n = 0", "n += 1; print(f'trace {n}')"),
        doing("c = Box(n=0)", "c.n += 1"),
        doing("Box.n = 0; c = Box()", "c.n += 2"),
        doing("Box.n = 0", "Box.n += 1"),
        doing("c = Box(n=0)", "setattr(c, 'n', getattr(c, 'n') + 1)"),
        doing("c = Box(n=0, k=2)", "c.n += 1; x = x * c.k / 2"),
        doing("S = type('S', (), {'__slots__': 'n'}); s = S(); s.n = 0", "s.n += 1"),
        doing("d = {'n': 0}", "d['n'] += 1"),
        doing("d = {}", "d['n'] = d.get('n', 0) + 1"),
        doing("d = collections.defaultdict(int)", "d['m'] += 1"),
        doing("d = collections.UserDict(n=0)", "d['n'] += 2"),
        doing("s = [0, 2]", "s[0] += 1; x = x * s[1] / 2"),
        doing("a = np.zeros(2)", "a[0] += 1"),
        doing("ticks = itertools.count()", "next(ticks)"),
        doing("log = []", "log.append(x.shape)", "log.append(0)"),
        doing("log = []", "log.append(x)", "log.clear()"),
        doing("log = []", "log.append([n for n in x.shape])"),
        doing("log = []", "log.extend(x.shape)"),
        doing("c = Box(log=[])", "c.log += [1]"),
        doing("log = []; note = lambda to, what: to.append(what)", "note(log, what=1)"),
        doing("log = []; note = log.append", "note(1)"),
        doing("log = []", "log is not None and log.append(1)"),
        doing("logs = {'a': []}", "logs['a'].append(1)"),
        doing("logs = {'a': []}", "logs.setdefault('a', []).append(1)"),
        doing("cs = [Box(n=0), Box(n=0)]", "for c in cs: c.n += 1"),
        doing("seen = set()", "seen.add(x.shape)"),
        doing("log = collections.deque()", "log.append(1)"),
        doing("kept = []", "kept.clear(); kept.append(x); x = kept[0]"),
        doing("stack = []", "stack.append(x); x = stack.pop()"),
        doing("c = Box()", "c.last = x; x = c.last"),
        doing("import logging", "logging.getLogger('a').warning('%s', x.shape)"),
        doing("import sys", "sys.stderr.write('tracing')"),
        doing("import time", "t = time.time(); print(round(time.time() - t, 2))"),
        doing("lock = threading.Lock()", "with lock: pass"),
        doing("import re", "re.compile('a+b').match('ab')"),
        doing("", "np.random.default_rng(0).normal()"),
        doing("", "np.random.RandomState(0).normal()"),
        doing("import random", "random.Random(0).random()"),
        doing("import random; r = random.Random()", "r.seed(0); r.random()"),
        doing("c = Box(k=2, step=0)", "assert c.k", "c.step += 1"),
        doing("c = Box(k=2, step=0)", "assert getattr(c, f'{\"k\"}')", "c.step += 1"),
        doing("c = Box(k=2, step=0)", "assert isinstance(c, Box) and c", "c.step += 1"),
        doing("cs = [Box(k=2, step=0)]", "assert all(c.k for c in cs)", "cs[0].step += 1"),
        doing("d = {'k': 2, 'step': 0}", "assert d['k'] and d.get('k')", "d['step'] += 1"),
        doing("s = [2]", "assert s[0]", "s.append(1)"),
        doing("a = np.ones((2, 2))", "assert a[0].all() and a.shape", "a[1] += 1"),
        doing("c = Box(k=2.0, name='a')", "assert c.k and c.name", "c = Box(k=4 / 2, name='a')"),
        doing("k = float('nan'); j = np.float32(k)", "assert k and j", "k, j = k + 1, j + 1"),
        steady(
            "a method behind a decorator",
            """
            def passing(function):
                @functools.wraps(function)
                def wrapper(*args, **kwargs):
                    return function(*args, **kwargs)
                return wrapper
            class Base(Box):
                def double(self, x, log):
                    log.append(1)
                    self.calls += 1
                    return x * 2
            class Agent(Base):
                @passing
                def double(self, x, *, log):
                    return super().double(x, log)
            agent, log = Agent(calls=0, step=0), []
            f = lambda x: agent.double(x, log=log)
            """,
            "agent.step += 1",
        ),
        steady(
            "a counter and a log in a forward",
            """
            class Net(nn.Module):
                calls = 0
                def __init__(self):
                    self.stats, self.log = Box(calls=0), collections.deque()
                def forward(self, x, log):
                    Net.calls += 1
                    self.stats.calls += 1
                    self.log.append(1)
                    log.append(1)
                    return x * 2
            net, log = Net(), []
            f = lambda x: net(x, log)
            """,
        ),
    ],
)
def test_side_effects_and_unread_values_pick_no_program(source, between):
    scope = run(source)
    compiled = singe.jit(scope["f"])
    for n in range(4):
        assert compiled(singe.tensor([float(n)])).item() == 2 * n
        exec(between, scope)
    assert compiled.compilations == 1


@pytest.mark.parametrize(
    ("setup", "body"),
    [
        ("n = 0", "n += 1; return x * n"),
        ("n = 0", "n = 1 - n; return x * n"),
        ("c = Box(n=0)", "c.n += 1; return x * c.n"),
        ("c = Box(n=0)", "c.n += 1; return x * sum(vars(c).values())"),
        ("log = []", "log.append(1); return x * len(log)"),
        ("s = [1, 2, 3, 4, 5]", "return x * s.pop()"),
        ("s = [0]", "s[0] += 1; return x * s[-1]"),
        ("a = np.zeros(1)", "a[0] += 1; return x * singe.tensor(a)"),
        ("a = np.zeros(1)", "np.add(a, 1, out=a); return x * float(a[0])"),
        ("ticks = itertools.count()", "return x * next(ticks)"),
        ("ticks = (n for n in range(9))", "return x * next(ticks)"),
        ("ticks = iter(range(9))", "return x * sum(itertools.islice(ticks, 1))"),
        ("c = Box(a=singe.ones(1), b=singe.zeros(1))", "c.a, c.b = c.b, c.a; return x * c.a"),
    ],
)
def test_a_function_that_changes_what_it_reads_runs_every_time(setup, body):
    def answers(wrap):
        function = wrap(run(f"{setup}\ndef f(x):\n    global n\n    {body}")["f"])
        return [function(singe.ones(1)).item() for _ in range(4)]

    assert answers(singe.jit) == answers(lambda function: function)


def test_a_value_that_is_kept_for_the_next_call_is_not_stale():
    scope = run("c = Box(old=1, new=1)\ndef f(x):\n    y, c.old = x * c.old, c.new\n    return y")
    compiled, found = singe.jit(scope["f"]), []
    for scope["c"].new in (1, 1, 5, 5, 5):
        found.append(compiled(singe.ones(1)).item())
    assert found == [1, 1, 1, 5, 5]


def test_the_time_is_not_a_constant(monkeypatch):
    compiled = singe.jit(run("import time\nf = lambda x: x + time.perf_counter_ns()")["f"])
    assert len({compiled(singe.tensor(0)).item() for _ in range(3)}) == 3


@pytest.mark.parametrize(
    ("setup", "draw", "message"),
    [
        ("", "np.random.default_rng().normal()", "has no seed"),
        ("", "np.random.RandomState().normal()", "has no seed"),
        ("", "np.random.Generator(np.random.PCG64()).normal()", "has no seed"),
        ("import random", "random.Random().random()", "has no seed"),
        ("import random", "random.SystemRandom().random()", "has no seed"),
        ("rng = np.random.default_rng(0)", "rng.normal()", "rng, a generator that lives outside"),
        ("c = Box(rng=np.random.RandomState(0))", "c.rng.rand()", r"c\.rng, a generator"),
        ("draw = np.random.default_rng(0).random", "draw()", "lives outside"),
        ("rng = np.random.default_rng(0)", "rng.spawn(1)[0].normal()", "lives outside"),
        ("import random; r = random.Random(0)", "r.uniform(0, 1)", "r, a generator"),
        ("import random", "random.choice([1, 2])", "global generator"),
        ("", "np.random.ranf()", "global generator"),
    ],
)
def test_draws_that_would_repeat_are_refused(setup, draw, message):
    function = run(f"{setup}\nf = lambda x: x * {draw}")["f"]
    line = function.__code__.co_firstlineno
    with pytest.raises(singe.SingeError, match=f"<string>:{line} draws from .*{message}"):
        singe.jit(function)(singe.ones(1))


def test_pytorch_tensors_and_draws_are_noticed():
    torch = pytest.importorskip("torch")
    weights = torch.ones(2)
    compiled = singe.jit(lambda x: x * singe.tensor(weights))
    assert compiled(singe.ones(2)).tolist() == [1, 1]
    weights.mul_(3)
    assert [compiled(singe.ones(2)).tolist() for _ in range(2)] == [[3, 3]] * 2
    assert compiled.compilations == 2
    with pytest.raises(singe.SingeError, match="draws from"):
        singe.jit(lambda x: x * torch.rand(1).item())(singe.ones(2))


def test_the_warning_names_what_keeps_changing():
    scope = run("cfg = Box(loss={'beta': 0})\nf = lambda x: x * cfg.loss['beta']")
    compiled = singe.jit(scope["f"])
    with pytest.warns(singe.SingeWarning, match=r"8 times.* cfg\.loss\['beta'\], which it reads"):
        for scope["cfg"].loss["beta"] in range(8):
            compiled(singe.ones(1))
    for scope["cfg"].loss["beta"] in range(8):
        assert compiled(singe.ones(1)).item() == scope["cfg"].loss["beta"]
    assert compiled.compilations == 8


def test_keys_never_become_code():
    table = {"'); raise SystemExit #\n": 2}
    compiled = singe.jit(lambda x: x * table["'); raise SystemExit #\n"])
    assert [compiled(singe.ones(1)).item() for _ in range(2)] == [2, 2]
    assert compiled.compilations == 1


def test_another_trace_hook_keeps_its_events():
    scope, lines = run("k = 2\ndef f(x):\n    y = x * k\n    return y"), []

    def hook(frame, event, _):
        if frame.f_code is scope["f"].__code__:
            lines.append((event, frame.f_lineno - frame.f_code.co_firstlineno))
            return hook
        return None

    compiled, outer = singe.jit(scope["f"]), sys.gettrace()
    sys.settrace(hook)
    try:
        found = [compiled(singe.ones(1)).item() for scope["k"] in (2, 2, 3)]
        assert sys.gettrace() is hook
    finally:
        sys.settrace(outer)
    assert found == [2, 2, 3]
    assert lines == [("call", 0), ("line", 1), ("line", 2), ("return", 2)] * 2


def test_a_debugger_that_takes_the_hook_leaves_no_unguarded_program():
    scope = run("import sys\nk = 2\ndef f(x):\n    sys.settrace(None)\n    return x * k")
    compiled, outer = singe.jit(scope["f"]), sys.gettrace()
    try:
        assert [compiled(singe.ones(1)).item() for scope["k"] in (2, 3)] == [2, 3]
    finally:
        sys.settrace(outer)


def test_arrays_of_any_type_are_compared_by_their_bits():
    table = np.array([np.nan, 0.0])
    compiled = singe.jit(lambda: 1 / singe.tensor(table)[1])
    assert [compiled().item() for table[1] in (0.0, 0.0, -0.0)] == [np.inf, np.inf, -np.inf]
    assert compiled.compilations == 2


def test_a_trace_may_start_fail_and_end_while_another_thread_is_tracing():
    """Python 3.12 crashes if a frame asks for instructions on a thread that has no hook."""
    inside, done = threading.Event(), threading.Event()
    waiting = singe.jit(lambda x: inside.set() or (done.wait(60) and x))
    other = threading.Thread(target=waiting, args=(singe.ones(1),))
    other.start()
    inside.wait(60)
    started = []

    def leaves_a_generator(x):
        started.append(n * 2 for n in range(3))
        return x + next(started[0])

    try:
        assert singe.jit(leaves_a_generator)(singe.ones(1)).item() == 1
        assert list(started[0]) == [2, 4]
        with pytest.raises(singe.SingeError, match="draws from"):
            singe.jit(lambda x: x + np.random.default_rng().random())(singe.ones(1))
    finally:
        done.set()
        other.join()


@pytest.mark.parametrize(
    "statement",
    [
        "import tempfile; tempfile.TemporaryFile().close()",
        "import multiprocessing; multiprocessing.RLock()",
        "np.random.seed(0); x = x + 0 * float(np.random.rand())",
    ],
)
def test_draws_that_cannot_change_a_result_are_allowed(statement):
    compiled = singe.jit(run(f"def f(x):\n    {statement}\n    return x * 2")["f"])
    assert [compiled(singe.ones(1)).item() for _ in range(5)] == [2] * 5
    assert compiled.compilations <= 2


def test_a_branch_on_a_logger_s_level_follows_it():
    scope = run(f"{LOGGER}\nf = lambda x: x * (2 if log.isEnabledFor(10) else 1)")
    compiled = singe.jit(scope["f"])
    assert [compiled(singe.ones(1)).item() for _ in range(3)] == [2] * 3
    scope["log"].level = 30
    scope["log"]._cache.clear()  # as `setLevel` does for a logger that has a manager
    assert compiled(singe.ones(1)).item() == 1
