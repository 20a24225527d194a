from tests import api_reference


def test_the_page_is_current():
    written = api_reference.PAGE.read_text(encoding="utf-8")
    assert written == api_reference.page(), "Run `python -m tests.api_reference`."


def test_every_public_name_has_a_docstring():
    things = [entry for _, found in api_reference.entries() for entry in found]
    assert [names for thing, names in things if not api_reference.summary(thing)] == []
