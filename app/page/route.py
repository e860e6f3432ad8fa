"""`GET /`. The page holds no data of its own, so it needs no token."""

from fastapi import APIRouter
from fastapi.responses import HTMLResponse

from app.page.document import CONTENT_SECURITY_POLICY, HTML

router = APIRouter()


@router.get("/", include_in_schema=False)
async def page() -> HTMLResponse:
    return HTMLResponse(HTML, headers={"Content-Security-Policy": CONTENT_SECURITY_POLICY})
