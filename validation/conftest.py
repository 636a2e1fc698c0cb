"""Without R every comparison fails; none is skipped. A whole run rewrites docs/validation.md."""

import pytest

from validation.report import PAGE, Report


@pytest.fixture(scope="session")
def report(request):
    report = Report()
    yield report
    config, option = request.config, request.config.option
    chosen = config.args_source is config.ArgsSource.ARGS or option.keyword or option.deselect
    if not (chosen or config.getoption("lf", False) or request.session.shouldfail):
        PAGE.write_text(report.page(), encoding="utf-8")
