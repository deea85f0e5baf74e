"""Guards the routes that change what the server serves."""

from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.record import current_record
from moonlet.entrypoints.api.shared_state import SharedState
from moonlet.entrypoints.api.tenants import current_tenant


def require_operator(shared: SharedState, enabled: bool, flag: str) -> None:
    """Raise a 403 unless `flag` has turned the route on, and the request has the operator's key.

    Each key is a tenant, and no tenant may change another's replies. So only the first key is the operator's.
    A page that may use the models is not the operator either: these routes read paths and delete files.
    """
    if not enabled:
        raise ApiError(403, f"This route is for the server's operator, and is off. {flag} turns it on.")
    if current_record().from_page and not shared.tenants.need_key:
        raise ApiError(403, "This route is for the server's operator. A web page can call it only with an --api-key.")
    if current_tenant() != shared.tenants.operator:
        raise ApiError(403, "This route is for the server's operator, and needs the first key of --api-key.")


def require_opt_in(shared: SharedState, enabled: bool, variable: str) -> None:
    """Does the same for a route that vLLM has only with `variable` set. Its clients take a 404 to mean that."""
    if not enabled:
        raise ApiError(404, f"This route is off. {variable} turns it on.")
    require_operator(shared, enabled, variable)
