package bus

import (
	"context"
	"strings"
)

// Fleet returns the name of the fleet that this connection belongs to.
func (b *Bus) Fleet() string { return strings.Split(b.prefix, ".")[1] }

// Overhear waits until ctx ends for a message of any fleet on the subject with
// this one token, and returns that fleet's name, or "" if none came.
func (b *Bus) Overhear(ctx context.Context, token string) string {
	subscription, err := b.conn.SubscribeSync("stoker.*." + token)
	if err != nil {
		return ""
	}
	defer subscription.Unsubscribe() //nolint:errcheck // It fails only if the subscription has ended.
	if subscription.AutoUnsubscribe(1) != nil {
		return ""
	}
	m, err := subscription.NextMsgWithContext(ctx)
	if err != nil {
		return ""
	}
	if name := strings.Split(m.Subject, ".")[1]; fleetName.MatchString(name) {
		return name
	}
	return ""
}
