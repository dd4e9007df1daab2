from tests.report.conftest import figures_only_on_request, with_figures  # noqa: F401
