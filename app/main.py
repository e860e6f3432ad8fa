"""The application for `uvicorn app.main:app`, configured by the environment."""

from app.api import create_app
from app.logs import configure_logging
from app.settings import SettingsError, load_settings

try:
    settings = load_settings()
    configure_logging(settings)
    app = create_app(settings)
except SettingsError as error:
    raise SystemExit(str(error)) from None
