"""Which addresses a file system may ask, and which of them get the user's storage options."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from iobench.core.errors import UsageError
from iobench.core.urls import absolute, address, is_url, is_web, public
from iobench.storage.remote.patience import RefusedError

# These protocols send credentials to one fixed service. Others send them to the URL's host.
_SERVICES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "az": "az", "abfs": "az", "hf": "hf"}
# Arguments of fsspec's web driver and of aiohttp, which may also stand in `client_kwargs`.
_WEB_SETTINGS = {
    *("proxy", "proxy_auth", "proxy_headers", "ssl", "verify_ssl", "timeout", "trust_env", "connector"),
    *("block_size", "cache_type", "cache_options", "simple_links", "same_scheme", "encoded"),
    *("allow_redirects", "max_redirects", "read_bufsize", "requote_redirect_url"),
}
_WEB_CREDENTIALS = {"headers", "auth", "cookies", "cookie_jar", "params", "get_client", "middlewares"}


class StorageOptions(dict[str, Any]):
    """A driver's arguments, which are never shown. They may be filed under protocols or addresses."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __repr__(self) -> str:
        return "{...}"


def without_credentials(web_options: Mapping[str, Any]) -> dict[str, Any]:
    """Return what any web server may be asked with."""
    kept = {name: value for name, value in web_options.items() if name in _WEB_SETTINGS}
    if inner := without_credentials(web_options["client_kwargs"]) if "client_kwargs" in web_options else {}:
        kept["client_kwargs"] = inner
    return kept


def _recipient(place: str) -> str:
    return place if "@" in place.split("/")[2] else _SERVICES.get(place.partition(":")[0], place)


def _names(options: Mapping[str, Any]) -> set[str]:
    return {*options, *options.get("client_kwargs", ())} - {"client_kwargs"}


@dataclass
class Access:
    options: StorageOptions
    given: set[str] = field(default_factory=set)
    """The addresses that the user has named, without their logins."""
    listed: set[str] = field(default_factory=set)
    """Those that a list names."""

    def _offered(self, protocol: str) -> dict[str, Any]:
        """Return the options for a protocol. A web server is not given options that are meant for buckets."""
        import fsspec

        protocols = fsspec.available_protocols()
        unfiled = {
            name: value for name, value in self.options.items() if not (name in protocols or is_url(name))
        }
        filed: dict[str, Any] = self.options.get(protocol, {})
        if not is_web(f"{protocol}://"):
            return (unfiled if unfiled.keys() != {"headers"} else {}) | filed
        settings: dict[str, Any] = fsspec.config.conf.get("http", {}) | fsspec.config.conf.get("https", {})
        return settings | (unfiled if _names(unfiled) <= _WEB_SETTINGS | _WEB_CREDENTIALS else {}) | filed

    def _recipients(self, place: str, offered: dict[str, Any]) -> set[str]:
        """Options are for the servers that the user named, or else for the only one that the list names."""
        for places in (self.given, self.listed):
            protocols = {other.partition(":")[0] for other in places}
            sharing = tuple(f"{protocol}:" for protocol in protocols if self._offered(protocol) == offered)
            if recipients := {_recipient(other) for other in places if other.startswith(sharing)}:
                break
        if places is self.listed and len(recipients) > 1:
            raise UsageError(
                f"the list names {len(recipients)} servers, and the storage options do not say which may be "
                f'sent them; file them under its address, as in {{"{place}": {{...}}}}'
            )
        return recipients

    def options_for(self, place: str) -> StorageOptions:
        """Raise for an address that neither the user nor a list has named."""
        if place not in self.given and place not in self.listed:
            raise RefusedError(f"{place}: lies outside the location that was named, so it is not asked")
        offered = self._offered(place.partition(":")[0])
        own: dict[str, Any] = {}
        for name in filter(is_url, self.options):
            if address(public(absolute(name))) == place:
                own |= self.options[name]
        harmless = without_credentials(offered) if is_web(place) else {}
        if offered != harmless and _recipient(place) not in self._recipients(place, offered):
            offered = harmless
        return StorageOptions(offered | own)
