package main

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync/atomic"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/store/peer"
)

// minPeerSecret makes a secret too long to guess from a handshake that was overheard.
const minPeerSecret = 16

// peerFlags let a store share its blocks with others.
type peerFlags struct {
	Listen     string   `name:"peer-listen" placeholder:"ADDR" help:"Address at which other stores can fetch this one's blocks, such as :8083. With --bus, stores that have it find each other."`
	Peer       []string `name:"peer" placeholder:"HOST:PORT" help:"Another store's --peer-listen (repeatable). A name stands for all its addresses, and the store skips itself."`
	Advertise  string   `name:"peer-advertise" placeholder:"HOST[:PORT]" help:"Where other stores reach --peer-listen. The default is its own address, or on 0.0.0.0 the one that this store connects from."`
	SecretFile *string  `name:"peer-secret-file" placeholder:"FILE" help:"File with a secret of at least 16 characters, the same on every store. Peers off loopback need it. It is watched for changes."`
	TLS        bool     `name:"peer-tls" help:"Encrypt what stores send each other. The secret vouches for both ends, so it needs no certificates. Set it on every store."`
}

// open checks the flags and binds the port. It returns nil if the store has no peers.
func (c *peerFlags) open(files *access.Files, log *slog.Logger) (*peer.Config, error) {
	config := &peer.Config{Advertise: c.Advertise, Peers: words(c.Peer), TLS: c.TLS, Log: log}
	switch {
	case c.Listen == "" && c.Advertise != "":
		return nil, errors.New("--peer-advertise needs --peer-listen")
	case c.TLS && c.SecretFile == nil:
		return nil, errors.New("--peer-tls needs --peer-secret-file")
	case c.Listen == "" && len(config.Peers) == 0 && c.SecretFile != nil:
		return nil, errors.New("--peer-secret-file needs --peer-listen or --peer")
	case c.Listen == "" && len(config.Peers) == 0:
		return nil, nil
	}
	if err := peer.CheckAdvertise(c.Advertise); err != nil {
		return nil, fmt.Errorf("--peer-advertise: %w", err)
	}
	for _, address := range config.Peers {
		if loopback, err := peer.CheckPeer(address); err != nil {
			return nil, fmt.Errorf("--peer: %w", err)
		} else if !loopback && c.SecretFile == nil {
			return nil, fmt.Errorf("--peer %s is not on loopback, so it needs --peer-secret-file", address)
		}
	}
	var err error
	if c.SecretFile != nil {
		config.Secret, err = followPeerSecret(files, *c.SecretFile, log)
	}
	if err != nil || c.Listen == "" {
		return config, err
	}
	address, err := net.ResolveTCPAddr("tcp", c.Listen)
	if err == nil && !address.IP.IsLoopback() && c.SecretFile == nil {
		return nil, fmt.Errorf("--peer-listen %s is not on loopback, so it needs --peer-secret-file: peers choose what an engine's cache holds", c.Listen)
	}
	if err == nil {
		config.Listener, err = net.Listen("tcp", address.String())
	}
	if err != nil {
		return nil, fmt.Errorf("--peer-listen: %w", err)
	}
	return config, nil
}

// followPeerSecret returns a function that gives the file's latest secret that was long enough.
func followPeerSecret(files *access.Files, path string, log *slog.Logger) (func() string, error) {
	var secret atomic.Pointer[string]
	tooShort := fmt.Errorf("--peer-secret-file: the secret in %s has under %d characters; make one with: openssl rand -hex 32", path, minPeerSecret)
	err := files.Secret("--peer-secret-file", path, func(text string) {
		if len(text) >= minPeerSecret {
			secret.Store(&text)
		} else if secret.Load() != nil {
			log.Warn("cannot use a changed file, so its last good content stays", "error", tooShort)
		}
	})
	if err == nil && secret.Load() == nil {
		err = tooShort
	}
	return func() string { return *secret.Load() }, err
}
