"""What `/reset_prefix_cache` does."""

import asyncio

from moonlet.entrypoints.api.errors import ApiError
from moonlet.entrypoints.api.served_models import ServedModels
from moonlet.entrypoints.api.tenants import current_tenant
from moonlet.worker.tiers.disk import DiskTier
from moonlet.worker.tiers.offload import ANY_NAME_PREFIX


async def reset_prefix_cache(models: ServedModels, name: str | None, external: bool) -> None:
    """Make the current tenant's later requests miss the cache of the named model, or without a name of every model.

    Pages do not say whose they are. So a tenant that is not alone gets a new salt, and its old pages age out.
    """
    engines = [service.engine for service in ([await models.service(name)] if name else models.loaded)]
    unloaded = [] if name else models.unloaded_settings()
    if len(models.shared.tenants) > 1:
        all_settings = [*(engine.settings for engine in engines), *unloaded]
        if external and any(settings.cache.prefix_cache_dir for settings in all_settings):
            message = "reset_external would delete other API keys' pages from --prefix-cache-dir. Leave it out."
            raise ApiError(403, message, "reset_external")
        models.shared.renew_reset_salt(current_tenant())
        return

    for engine in engines:
        engine.reset_prefix_cache(external)
    if external:
        for folder in {settings.cache.prefix_cache_dir for settings in unloaded}:
            if folder:
                await asyncio.to_thread(_delete_all_pages, str(folder))


def _delete_all_pages(folder: str) -> None:
    """Only a loaded model knows how the names of its own pages start."""
    DiskTier(folder, size=0).clear(ANY_NAME_PREFIX)
