package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"strings"

	"github.com/stoker-llm/stoker/internal/proxy"
	"github.com/stoker-llm/stoker/internal/server"
)

type accessFlags struct {
	APIKey        []string `name:"api-key" sep:"none" placeholder:"KEY[,pin][,priority]" help:"Admit only clients with this key, which may be given the right to pin or to set priority (repeatable)."`
	EngineAPIKey  string   `name:"engine-api-key" placeholder:"KEY" help:"API key of the engines that agents register, since none travels on the bus."`
	MaxBody       byteSize `default:"64MiB" help:"Largest request body."`
	MaxBodyMemory byteSize `default:"2GiB" help:"Most bytes of request bodies to hold at once; more requests get 429."`
}

func (c *accessFlags) apply(_ context.Context, config *server.Config) error {
	config.Proxy.MaxBody, config.Proxy.MaxBodyMemory = int64(c.MaxBody), int64(c.MaxBodyMemory)
	config.EngineKey = c.EngineAPIKey
	if strings.ContainsFunc(c.EngineAPIKey, func(r rune) bool { return r <= ' ' || r == ',' || r > '~' }) {
		return errors.New("--engine-api-key must be ASCII, with no commas or spaces")
	}
	for _, text := range words(c.APIKey) {
		key, err := proxy.ParseKey(text)
		if err != nil {
			return fmt.Errorf("--api-key: %w", err)
		}
		config.Proxy.Keys = append(config.Proxy.Keys, key)
	}
	return nil
}

// engineTLSFlags say how to reach engines whose URLs are https.
type engineTLSFlags struct{}

// load returns nil when no flag is set.
func (*engineTLSFlags) load() (*tls.Config, error) { return nil, nil }
