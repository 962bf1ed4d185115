package main

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/stoker-llm/stoker/internal/access"
	"github.com/stoker-llm/stoker/internal/bus"
	"github.com/stoker-llm/stoker/internal/store/control"
)

func (c *ctlCommand) askRouter(ctx context.Context, method, path string, body []byte, result any) error {
	if c.Store != "" {
		return errors.New("this needs a router's --admin, not --store")
	}
	return c.call(ctx, routerAdmin, method, path, body, result)
}

func (c *ctlCommand) askStore(ctx context.Context, request control.Request, result any) error {
	if c.Store == "" {
		method, path, body := request.HTTP()
		return c.call(ctx, storeAdmin, method, path, body, result)
	}
	b, err := bus.Open(c.Bus, "stoker ctl", slog.New(slog.DiscardHandler))
	if err != nil {
		return err
	}
	defer b.Close()
	ctx, cancel := context.WithTimeout(ctx, ctlTimeout)
	defer cancel()
	return control.Ask(ctx, b, c.Store, request, result)
}

// call sends a request to --admin, or else to fallback, and reads the reply into result.
func (c *ctlCommand) call(ctx context.Context, fallback, method, path string, body []byte, result any) error {
	base := strings.TrimRight(cmp.Or(c.Admin, fallback), "/")
	switch scheme, _, given := strings.Cut(base, "://"); {
	case !given && c.AdminCA != "":
		base = "https://" + base
	case !given:
		base = "http://" + base
	case c.AdminCA != "" && !strings.EqualFold(scheme, "https"):
		return errors.New("--admin-ca needs an https address in --admin")
	}
	client, err := c.client()
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, method, base+path, bytes.NewReader(body))
	if err != nil {
		return fmt.Errorf("--admin: %w", err)
	}
	request.Header.Set("Content-Type", "application/json")
	if token := strings.TrimSpace(c.AdminToken); token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	response, err := client.Do(request)
	if failure, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return fmt.Errorf("the admin port's certificate is not trusted (see --admin-ca): %s", printable(failure.Err.Error()))
	}
	if err != nil {
		return fmt.Errorf("no answer from the admin port (set it with --admin): %w", err)
	}
	defer response.Body.Close()
	reply, err := io.ReadAll(io.LimitReader(response.Body, maxCtlBytes))
	switch {
	case err != nil:
		return err
	case response.StatusCode/100 != 2:
		message := cmp.Or(gjson.GetBytes(reply, "error.message").Str, base+path+" answered "+response.Status)
		return &control.Error{Status: response.StatusCode, Message: printable(message)}
	case json.Unmarshal(reply, result) != nil:
		return fmt.Errorf("%s is not the admin port of a router or a store", base)
	}
	return nil
}

// client returns one that trusts --admin-ca. It follows no redirect, which could take the token elsewhere.
func (c *ctlCommand) client() (*http.Client, error) {
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true}
	if c.AdminCA != "" {
		roots, err := access.ReadCAs(c.AdminCA)
		if err != nil {
			return nil, fmt.Errorf("--admin-ca: %w", err)
		}
		transport.TLSClientConfig = &tls.Config{RootCAs: roots}
	}
	return &http.Client{
		Transport: transport, Timeout: ctlTimeout,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}, nil
}
