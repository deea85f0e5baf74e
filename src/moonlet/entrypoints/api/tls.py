"""The server's side of HTTPS."""

import ssl

from moonlet.common.errors import LoadError
from moonlet.entrypoints.api.options import ServerOptions


def tls_context(options: ServerOptions) -> ssl.SSLContext | None:
    """The context is made here, because uvicorn would find a wrong file only after the model has loaded."""
    if not options.ssl_certfile:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(options.ssl_cert_reqs)
    try:
        context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile)
        if options.ssl_ca_certs:
            context.load_verify_locations(options.ssl_ca_certs)
        if options.ssl_ciphers:
            context.set_ciphers(options.ssl_ciphers)
    except OSError as error:
        raise LoadError(f"Cannot serve HTTPS with {options.ssl_certfile} and the other --ssl flags: {error}") from None
    return context
