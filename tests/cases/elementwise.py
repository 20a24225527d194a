import operator

import numpy as np
from scipy import special

from singa_lite import autograd as ag
from tests.cases import Between, Case, same

POSITIVE, UNIT = Between(0.2, 3), Between(-0.9, 0.9)
INTEGERS, DIVISORS = np.array([-7, -3, 0, 5, 8]), np.array([2, -2, 3, -4, 4])
BOOLS = np.array([[True], [False], [True]])
BROADCASTS = [[(3, 19), (3, 19)], [(2, 1, 17), (3, 1)], [(), (5,)], [(0, 3), (3,)]]

CASES = [
    *[
        same(f.__name__, f, *shapes)
        for f in (operator.add, operator.sub, operator.mul)
        for shapes in BROADCASTS
    ],
    *[
        same(f.__name__, f, (3, 1), POSITIVE)
        for f in (operator.truediv, operator.floordiv, operator.mod)
    ],
    *[
        same(f.__name__, f, INTEGERS, DIVISORS)
        for f in (operator.floordiv, operator.mod, operator.truediv)
    ],
    *[
        same(name, getattr(operator, name), INTEGERS, np.array([[0], [5]]))
        for name in ("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "xor")
    ],
    same("logic", lambda a, b: (a & b.T) | ~(a ^ b.T), BOOLS, BOOLS),
    same("pow", operator.pow, POSITIVE, (19,)),
    same("powers", lambda x: x**2 + x**3 + 2**x + x**0 + x**1, (3, 19)),
    same("roots", lambda x: x**0.5 + x**-1 + x**-0.5, POSITIVE),
    same("scalars", lambda x: 1 - 2 / x + x * np.sqrt(3) - 4, POSITIVE),
    Case(ag.maximum, [(3, 19), (19,)], np.maximum),
    Case(ag.minimum, [(3, 1), (19,)], np.minimum),
    Case(ag.where, [BOOLS, (3, 5), (5,)], np.where),
    Case(lambda x: x.astype(np.int32), [Between(-9, 9)], lambda x: x.astype(np.int32), "cast"),
    *[
        Case(getattr(ag, name), [spec], reference)
        for name, spec, reference in [
            ("negative", (3, 19), np.negative),
            ("abs", (3, 19), np.abs),
            ("sign", (3, 19), np.sign),
            ("floor", Between(-9, 9), np.floor),
            ("ceil", Between(-9, 9), np.ceil),
            ("rounde", Between(-9, 9), np.rint),
            ("sqrt", POSITIVE, np.sqrt),
            ("reciprocal", POSITIVE, np.reciprocal),
            ("exp", (3, 19), np.exp),
            ("log", POSITIVE, np.log),
            ("erf", (3, 19), special.erf),
            ("sin", (3, 19), np.sin),
            ("cos", (3, 19), np.cos),
            ("tan", UNIT, np.tan),
            ("asin", UNIT, np.arcsin),
            ("acos", UNIT, np.arccos),
            ("atan", (3, 19), np.arctan),
            ("sinh", (3, 19), np.sinh),
            ("cosh", (3, 19), np.cosh),
            ("tanh", (3, 19), np.tanh),
            ("asinh", (3, 19), np.arcsinh),
            ("acosh", Between(1.2, 4), np.arccosh),
            ("atanh", UNIT, np.arctanh),
            ("identity", (1,), lambda x: x),
            ("relu", (3, 19), lambda x: x * (x > 0)),
            ("sigmoid", Between(-30, 30), special.expit),
        ]
    ],
    Case(ag.Softmax(0), [(19, 3)], lambda x: special.softmax(x, 0)),
    Case(ag.Softmax(-1), [Between(900, 905, (2, 3, 17))], lambda x: special.softmax(x, -1)),
    Case(ag.LogSoftmax(1), [(2, 5, 3)], lambda x: special.log_softmax(x, 1)),
]
