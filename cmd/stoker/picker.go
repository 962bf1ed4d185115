package main

import (
	"errors"
	"fmt"

	"github.com/stoker-llm/stoker/internal/server"
)

type pickerFlags struct {
	Address   string `name:"picker" placeholder:"ADDR" help:"Also answer a gateway here as its endpoint picker (Envoy's ext_proc), such as on :9002."`
	Plaintext bool   `name:"picker-plaintext" help:"Serve --picker without TLS."`
	Cert      string `name:"picker-tls-cert" placeholder:"FILE" help:"Certificate chain of --picker, in place of a self-signed one. It is watched for changes."`
	Key       string `name:"picker-tls-key" placeholder:"FILE" help:"Private key of --picker-tls-cert."`
	Fallbacks int    `name:"picker-fallbacks" placeholder:"N" help:"Further endpoints to give the gateway for its retries. Envoy's ORIGINAL_DST cluster fails with any."`
}

// maxFallbacks keeps the header that lists them short.
const maxFallbacks = 16

// apply runs after the access flags, which set config.Files.
func (c *pickerFlags) apply(config *server.Config) (err error) {
	switch {
	case c.Address == "" && *c != pickerFlags{}:
		return errors.New("the --picker-* flags need --picker")
	case c.Plaintext && c.Cert != "":
		return errors.New("give --picker-plaintext or --picker-tls-cert, not both")
	case c.Fallbacks < 0 || c.Fallbacks > maxFallbacks:
		return fmt.Errorf("--picker-fallbacks must be from 0 to %d", maxFallbacks)
	case config.Files == nil: // The access flags have an error.
		return nil
	}
	config.Picker.Address, config.Picker.Plaintext, config.Proxy.Fallbacks = c.Address, c.Plaintext, c.Fallbacks
	config.Picker.TLS, err = config.Files.Certificate("--picker-tls-", c.Cert, c.Key)
	return err
}
