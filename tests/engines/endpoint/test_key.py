"""The key, and whom it is sent to."""

import datetime
import ipaddress
import pickle
import ssl
import traceback
from pathlib import Path

import pytest

from pipeline import PipelineError
from pipeline.engines.endpoint.failures import EndpointSetupError
from tests.engines.endpoint.calls import GOOD, client, embed, failure
from tests.servers import Raw, Reply, scripted

KEY = "sk-a/long+key=of-many-letters"


def test_a_key_is_sent_only_when_asked_for_and_is_in_no_pickle(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
    with scripted(GOOD) as server, client(server) as without, client(server, key_env="OPENAI_API_KEY") as keyed:
        assert embed(without) == embed(keyed)
        stored = pickle.dumps(keyed)
        assert KEY.encode() not in stored
        with pickle.loads(stored) as copy:
            embed(copy)
        assert [seen.headers["Authorization"] for seen in server.requests] == [None, *[f"Bearer {KEY}"] * 2]
        for value, message in (("", "is not set"), (f"{KEY}\nmore", "one line")):
            monkeypatch.setenv("OPENAI_API_KEY", value)
            with pytest.raises(EndpointSetupError) as caught:
                client(server, key_env="OPENAI_API_KEY")
            assert caught.match(message) and KEY not in str(caught.value)


@pytest.mark.parametrize(
    "reply",
    [
        Reply({"error": {"message": f"Bad key {KEY}"}}, 401),
        Reply(f"{'x' * 190}{KEY}{'y' * 9000}\x1b[2J{KEY}{'z' * 180}".encode(), 500),
        Reply(b'["%b"]' % KEY.replace("/", "\\/").encode()),
        Reply({**GOOD, "headers": KEY}),
        Reply(b"", 302, {"Location": f"/login/{KEY}"}),
        Raw([f"{KEY}\r\n".encode()]),
    ],
)
def test_a_servers_text_is_short_printable_and_without_the_key(reply, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    with scripted(reply) as server, client(server, key_env="MY_KEY") as ours:
        error = failure(ours, PipelineError)
    shown = "".join(traceback.format_exception(error)) + repr(pickle.dumps(error))
    assert KEY[:4] not in shown and KEY[-10:] not in shown
    assert len(error.args[0]) < 600 and error.args[0].isprintable()


def certificate_for(address):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=tests")
    now, day, pem = datetime.datetime.now(datetime.UTC), datetime.timedelta(1), serialization.Encoding.PEM
    made = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    made = made.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))]), False)
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    Path("server.pem").write_bytes(made.sign(key, hashes.SHA256()).public_bytes(pem) + private)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("server.pem")
    return context


def test_a_certificate_must_be_trusted_and_be_the_hosts_own(monkeypatch):
    with scripted(GOOD, tls=certificate_for("127.0.0.1")) as server:
        with client(server, True) as ours:
            failure(ours, EndpointSetupError, "not trusted: self.signed")
        monkeypatch.setenv("SSL_CERT_FILE", "server.pem")
        with client(server) as ours:
            ours.connect()
            assert embed(ours) == embed(ours, "a" * 2**20) == [[1, 2]]
    assert len(server.requests) == 2 and len({seen.port for seen in server.requests}) == 1
    with scripted(GOOD, tls=certificate_for("127.0.0.2")) as server, client(server) as ours:
        failure(ours, EndpointSetupError, "mismatch")
