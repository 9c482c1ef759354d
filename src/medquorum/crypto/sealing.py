"""Hashes, derived keys, authenticated encryption and key streams."""

from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

Buffer = bytes | bytearray | memoryview
NONCE = 12
OVERHEAD = NONCE + 16


def digest(data: Buffer, salt: bytes | None = None) -> str:
    """BLAKE3 in hex. With a 32-byte salt, only its holders can test a guess at the data."""
    return blake3(data, key=salt).hexdigest()


def derive(purpose: str, *parts: bytes) -> bytes:
    """A 32-byte key for one purpose."""
    hasher = blake3(derive_key_context=f"medquorum 1 {purpose}")
    for part in parts:
        hasher.update(len(part).to_bytes(8, "little") + part)
    return hasher.digest()


def seal(key: bytes, data: Buffer, context: bytes = b"") -> bytearray:
    """AES-256-GCM with a nonce made from the content, so that sites sealing one thing get the same bytes."""
    nonce = blake3(data, key=derive("nonce", key, context)).digest(NONCE)
    sealed = bytearray(len(data) + OVERHEAD)
    sealed[:NONCE] = nonce
    AESGCM(key).encrypt_into(nonce, data, context, memoryview(sealed)[NONCE:])
    return sealed


def unseal(key: bytes, sealed: Buffer, context: bytes = b"") -> bytes | None:
    """The content, or None if it was changed or sealed for another key or context."""
    view = memoryview(sealed)
    try:
        return AESGCM(key).decrypt(bytes(view[:NONCE]), view[NONCE:], context)
    except (InvalidTag, ValueError):
        return None


def stream(key: bytes) -> CipherContext:
    """AES-CTR from a zero counter. Each key serves one stream."""
    return Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
