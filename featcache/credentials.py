"""What it takes to reach one of our clusters: its address, and the key that all its parts share."""

import datetime
import json
import os
from pathlib import Path
from typing import NamedTuple, Self

from featcache.durable import replacing
from featcache.errors import SettingsError

FORMAT_VERSION = 1
SERVICE_VARIABLE = "DCCL_SERVICE"
SERVICE_FOLDER = "~/.dccl/service"

_LIFETIME = datetime.timedelta(days=3650)
_CLOCK_SLACK = datetime.timedelta(days=1)


class Credentials(NamedTuple):
    """A self-signed certificate and its key, as PEM text. Each end trusts this one alone."""

    certificate: str
    key: str

    @classmethod
    def new(cls) -> Self:
        from cryptography import x509  # slow to import, and clients do without
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec

        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name.from_rfc4514_string("CN=dccl")
        now = datetime.datetime.now(datetime.UTC)
        certificate = x509.CertificateBuilder(
            issuer_name=name,
            subject_name=name,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - _CLOCK_SLACK,
            not_valid_after=now + _LIFETIME,
        ).sign(key, hashes.SHA256())
        pem = serialization.Encoding.PEM
        secret = key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        return cls(certificate.public_bytes(pem).decode(), secret.decode())

    def are_intact(self) -> bool:
        from cryptography import exceptions, x509
        from cryptography.hazmat.primitives.serialization import load_pem_private_key

        try:
            certificate = x509.load_pem_x509_certificate(str(self.certificate).encode())
            certificate.verify_directly_issued_by(certificate)
            key = load_pem_private_key(str(self.key).encode(), None)
        except (
            ValueError,
            TypeError,
            x509.InvalidVersion,
            exceptions.InvalidSignature,
            exceptions.UnsupportedAlgorithm,
        ):
            return False
        return key.public_key() == certificate.public_key()


class Contact(NamedTuple):
    """A scheduler file: Dask's own has an address, and the service's adds its credentials."""

    address: str
    credentials: Credentials | None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            record = json.loads(path.read_bytes())
            address, credentials = record["address"], record.get("credentials")
            return cls(str(address), Credentials(**credentials) if credentials else None)
        except OSError as error:
            raise SettingsError(
                f"The scheduler file {path} cannot be read: {error.strerror}. --scheduler takes "
                "an address such as tcp://HOST:PORT, or the file that `dccl serve` named, which "
                "only its owner can read."
            ) from error
        except (ValueError, KeyError, TypeError) as error:
            raise SettingsError(
                f"{path} is no scheduler file: that is a JSON object with an address."
            ) from error

    def write(self, path: Path) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "address": self.address,
            "credentials": self.credentials._asdict() if self.credentials else None,
        }
        with replacing(path) as partial:
            partial.touch(mode=0o600)
            partial.write_text(json.dumps(record, indent=2))


def service_file(folder: Path | None = None) -> Path:
    """The scheduler file of the service in `folder`, or of this user's usual one."""
    folder = folder or Path(os.environ.get(SERVICE_VARIABLE) or SERVICE_FOLDER)
    return folder.expanduser().absolute() / "scheduler.json"
