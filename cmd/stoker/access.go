package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/server"
)

// A flag that switches a guard on is a pointer, so that an unset shell
// variable is an error and not an open door.
type accessFlags struct {
	APIKey           []string `name:"api-key" sep:"none" placeholder:"KEY[,OPTION...]" help:"Admit only clients with this key (repeatable). Options: name=NAME, rpm=N and tpm=N (requests and tokens a minute), class=NAME, and the rights classes[=A+B], pin, priority and tenants."`
	APIKeyFile       *string  `name:"api-key-file" placeholder:"FILE" help:"File with one KEY[,OPTION...] a line, which is watched for changes."`
	SaltPerKey       bool     `help:"Give each API key its own cache salt, so that none can time another's prompts."`
	TenantSecretFile string   `placeholder:"FILE" help:"File with a secret, the same on every router, that keys the salts and tenant ids made from clients' keys."`

	TLSCert string `name:"tls-cert" placeholder:"FILE" help:"Certificate chain that makes the front door https. It is watched for changes."`
	TLSKey  string `name:"tls-key" placeholder:"FILE" help:"Private key of --tls-cert."`

	Admin adminFlags `embed:""`

	EngineAPIKey     string         `name:"engine-api-key" placeholder:"KEY" help:"API key of the engines that are found in pods, and of those that agents register, since none travels on the bus."`
	EngineAPIKeyFile string         `name:"engine-api-key-file" placeholder:"FILE" help:"File that holds --engine-api-key. It is watched for changes."`
	EngineTLS        engineTLSFlags `embed:""`

	MaxBody        byteSize `default:"${max_body}" help:"Largest request body."`
	MaxBodyMemory  byteSize `default:"${max_body_memory}" help:"Most bytes of bodies to hold at once; more requests get 429, and replies take at most a quarter."`
	MaxConnections int      `placeholder:"N" help:"Most connections to the front door; more get 503. The default is half the limit on open files, up to 65536."`
}

// maxConnections is the most that --max-connections takes: Linux's default ceiling on open files.
const maxConnections = 1 << 20

func (c *accessFlags) apply(_ context.Context, config *server.Config) (err error) {
	if c.MaxConnections < 0 || c.MaxConnections > maxConnections {
		return fmt.Errorf("--max-connections must be from 1 to %d", maxConnections)
	}
	config.Proxy.MaxBody, config.Proxy.MaxBodyMemory, config.MaxConnections = int64(c.MaxBody), int64(c.MaxBodyMemory), c.MaxConnections
	config.EngineKey, err = c.engineKey()
	if err != nil {
		return err
	}
	if info, err := os.Stat(c.EngineAPIKeyFile); err == nil && info.Mode().IsRegular() { // A pipe can be read only once.
		config.EngineKeyFile = c.EngineAPIKeyFile
	}
	config.Fleet.EngineTLS, err = c.EngineTLS.load()
	if err != nil {
		return err
	}
	config.Files = c.EngineTLS.files
	config.TLS, err = config.Files.Certificate("--tls-", c.TLSCert, c.TLSKey)
	if err != nil {
		return err
	}
	config.AdminAccess, err = c.Admin.load(config.Files)
	if err != nil {
		return err
	}
	if c.TenantSecretFile != "" {
		config.Proxy.TenantSecret, err = access.ReadSecret(c.TenantSecretFile)
		if err != nil {
			return fmt.Errorf("--tenant-secret-file: %w", err)
		}
	}
	config.Proxy.SaltPerKey = c.SaltPerKey
	config.Proxy.Keyring, err = c.keyring(config.Files, config.Proxy.TenantSecret)
	return err
}

// keyring returns nil when the front door needs no key.
func (c *accessFlags) keyring(files *access.Files, tenantSecret string) (*access.Keyring, error) {
	var keys []access.Key
	for _, text := range words(c.APIKey) {
		key, err := access.ParseKey(text)
		if err != nil {
			return nil, fmt.Errorf("--api-key: %w", err)
		}
		keys = append(keys, key)
	}
	switch {
	case c.APIKeyFile != nil:
		ring := access.NewKeyring(keys, tenantSecret)
		return ring, ring.Follow(files, *c.APIKeyFile)
	case len(keys) > 0:
		return access.NewKeyring(keys, tenantSecret), nil
	case c.SaltPerKey:
		return nil, errors.New("--salt-per-key needs --api-key or --api-key-file")
	}
	return nil, nil
}

func (c *accessFlags) engineKey() (key string, err error) {
	switch key = c.EngineAPIKey; {
	case c.EngineAPIKeyFile != "" && key != "":
		return "", errors.New("give --engine-api-key or --engine-api-key-file, not both")
	case c.EngineAPIKeyFile != "":
		if key, err = access.ReadSecret(c.EngineAPIKeyFile); err != nil {
			return "", fmt.Errorf("--engine-api-key-file: %w", err)
		}
	}
	if strings.ContainsFunc(key, func(r rune) bool { return r <= ' ' || r == ',' || r > '~' }) {
		return "", errors.New("--engine-api-key must be ASCII, with no commas or spaces")
	}
	return key, nil
}

// adminFlags guard the admin port of a router or a store.
type adminFlags struct {
	Token       *string `name:"admin-token" placeholder:"TOKEN" help:"Bearer token that the admin port needs. With none, it serves only loopback."`
	TokenFile   *string `name:"admin-token-file" placeholder:"FILE" help:"File with one admin token a line, which is watched for changes."`
	OpenMetrics bool    `name:"admin-open-metrics" help:"Serve /metrics to anyone who can reach the admin port, with no token."`
	Cert        string  `name:"admin-tls-cert" placeholder:"FILE" help:"Certificate chain that makes the admin port https. It is watched for changes."`
	Key         string  `name:"admin-tls-key" placeholder:"FILE" help:"Private key of --admin-tls-cert."`
}

func (c *adminFlags) load(files *access.Files) (admin access.Admin, err error) {
	admin.OpenMetrics = c.OpenMetrics
	admin.Tokens, err = loadTokens(files, "--admin-token", c.Token, c.TokenFile)
	if err == nil {
		admin.TLS, err = files.Certificate("--admin-tls-", c.Cert, c.Key)
	}
	return admin, err
}

// loadTokens returns the tokens that a flag or its -file twin gives, or nil.
func loadTokens(files *access.Files, flag string, token, path *string) (*access.AdminTokens, error) {
	switch {
	case token != nil && path != nil:
		return nil, fmt.Errorf("give %s or %[1]s-file, not both", flag)
	case token != nil:
		return access.AdminToken(flag, strings.TrimSpace(*token))
	case path != nil:
		return files.AdminTokens(flag+"-file", *path)
	}
	return nil, nil
}

// engineTLSFlags say how to reach engines whose URLs are https.
type engineTLSFlags struct {
	CA   string `name:"engine-ca" placeholder:"FILE" help:"Certificates that https engines must be signed by, in place of the system's."`
	Cert string `name:"engine-tls-cert" placeholder:"FILE" help:"Certificate to present to https engines. It is watched for changes."`
	Key  string `name:"engine-tls-key" placeholder:"FILE" help:"Private key of --engine-tls-cert."`

	// files is set by load, and keeps the certificate fresh while it runs.
	files *access.Files
}

// load returns nil when no flag is set.
func (c *engineTLSFlags) load() (*tls.Config, error) {
	c.files = new(access.Files)
	config, err := c.files.Certificate("--engine-tls-", c.Cert, c.Key)
	if err != nil || c.CA == "" {
		return config, err
	}
	if config == nil {
		config = new(tls.Config)
	}
	config.RootCAs, err = access.ReadCAs(c.CA)
	if err != nil {
		return nil, fmt.Errorf("--engine-ca: %w", err)
	}
	return config, nil
}
