package peer

import (
	"crypto/ed25519"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"net"
	"regexp"
	"slices"
	"syscall"
	"time"
)

// Version is the protocol's.
const Version = 1

const (
	magic     = "STOKPEER"
	nonceSize = 32
	// An opening is the magic, the version, whether TLS follows, and a nonce.
	versionEnd  = len(magic) + 2
	openingSize = versionEnd + 1 + nonceSize
	// The roles keep one end's proof from serving as the other's.
	dialler, listener = "stoker dialler", "stoker listener"
)

var errSecret = errors.New("the two stores have different secrets in --peer-secret-file, or only one has any")

// A hello introduces a store, in a handshake or on the bus.
type hello struct {
	ID string `json:"id"`
	// Address is empty if the store does not listen. With no host, that of the connection is meant.
	Address string `json:"address,omitzero"`
}

var idPattern = regexp.MustCompile(`^[A-Za-z0-9_-]{1,64}$`)

func parseHello(text []byte) (h hello, err error) {
	if len(text) > maxHello || json.Unmarshal(text, &h) != nil || !idPattern.MatchString(h.ID) {
		return hello{}, fmt.Errorf("%w: its hello is malformed", errMalformed)
	}
	if h.Address == "" {
		return h, nil
	}
	if _, _, err := splitAddress(h.Address); err != nil {
		return hello{}, fmt.Errorf("%w: the address in its hello is malformed", errMalformed)
	}
	return h, nil
}

func (h hello) encode() []byte {
	text, _ := json.Marshal(h) // Both fields have been checked.
	return text
}

// newTLS returns settings for both ends. The certificate is made here and nobody checks
// it: the proofs cover the TLS session's keys, so the secret vouches for the session.
func newTLS() (*tls.Config, error) {
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, err
	}
	template := new(x509.Certificate)
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	return &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}},
		MinVersion:   tls.VersionTLS13, InsecureSkipVerify: true, SessionTicketsDisabled: true, DynamicRecordSizingDisabled: true,
	}, err
}

// shake makes a conn of a new socket, and returns the other end's hello. The caller closes the socket if it fails.
func (n *Node) shake(socket net.Conn, role string) (*conn, hello, error) {
	_ = socket.SetDeadline(time.Now().Add(n.config.Patience))
	c := &conn{Conn: socket, socket: socket, patience: n.config.Patience}
	transcript, err := n.open(c, role)
	if err != nil {
		return nil, hello{}, err
	}
	secret := n.config.Secret()
	introduce := func() error {
		text := n.hello.encode()
		return c.send(kindHello, append(prove(secret, role, transcript, text), text...))
	}
	// The dialler goes first, so that a stranger who connects gets nothing to guess the secret from.
	other := dialler
	if role == dialler {
		other, err = listener, introduce()
	}
	if err != nil {
		return nil, hello{}, err
	}
	k, body, err := readFrame(c, maxHello)
	if err != nil {
		return nil, hello{}, err
	}
	if k != kindHello || len(body) < sha256.Size || !hmac.Equal(body[:sha256.Size], prove(secret, other, transcript, body[sha256.Size:])) {
		_ = c.send(kindRefusal, []byte(errSecret.Error())) // It is only a courtesy.
		return nil, hello{}, errSecret
	}
	theirs, err := parseHello(body[sha256.Size:])
	if err == nil && role == listener {
		err = introduce()
		if err == nil && theirs.ID == n.hello.ID { // The dialler has learned as much, and must get nothing more.
			err = io.EOF
		}
	}
	c.id = theirs.ID
	return c, theirs, err
}

func prove(secret, role string, parts ...[]byte) []byte {
	mac := hmac.New(sha256.New, []byte(secret))
	mac.Write(append([]byte(role), slices.Concat(parts...)...))
	return mac.Sum(nil)
}

// open exchanges openings and starts TLS. It returns what the proofs must cover.
func (n *Node) open(c *conn, role string) (transcript []byte, err error) {
	ours, theirs := append(le.AppendUint16([]byte(magic), Version), bit(n.tls != nil)), make([]byte, openingSize)
	ours = append(ours, make([]byte, nonceSize)...)
	rand.Read(ours[versionEnd+1:])
	if _, err := c.Write(ours); err != nil {
		return nil, err
	}
	got, err := io.ReadAtLeast(c, theirs, versionEnd)
	switch version := le.Uint16(theirs[len(magic):]); {
	case err != nil:
		return nil, err
	case string(theirs[:len(magic)]) != magic:
		return nil, errors.New("it is not a store: check the port against its --peer-listen")
	case version != Version:
		return nil, fmt.Errorf("it speaks version %d of the peer protocol, and this store version %d", version, Version)
	}
	if _, err := io.ReadFull(c, theirs[got:]); err != nil {
		return nil, err
	}
	if theirs[versionEnd] != ours[versionEnd] {
		return nil, errors.New("only one of the two stores has --peer-tls")
	}

	transcript, secure := slices.Concat(ours, theirs), tls.Client
	if role == listener {
		transcript, secure = slices.Concat(theirs, ours), tls.Server
	}
	if n.tls == nil {
		if direct, ok := c.socket.(syscall.Conn); ok {
			c.raw, err = direct.SyscallConn()
		}
		return transcript, err
	}
	session := secure(c.socket, n.tls)
	if err := session.Handshake(); err != nil {
		return nil, err
	}
	state := session.ConnectionState()
	keys, err := state.ExportKeyingMaterial("EXPORTER-stoker-peer", nil, sha256.Size)
	c.Conn = session
	return append(transcript, keys...), err
}
