import pytest

import probgraph as pg
from tests.experiments.report.pages import Page


@pytest.fixture
def report(tmp_path):
    def write(model, result, **options):
        verdict = pg.write_report(model, result, tmp_path / "new" / "report.html", **options)
        page = Page(tmp_path / "new" / "report.html")
        assert "which failed" not in page.text
        assert all(
            x in page.text for x in (verdict.headline, *verdict.findings, *verdict.omissions)
        )
        return verdict, page

    return write
