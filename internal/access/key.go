package access

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/stoker-llm/stoker/internal/util/textfile"
)

const (
	// maxKeys bounds a file, and with it the values of the metrics' key label.
	maxKeys = 100_000
	// maxRate keeps one unit's share of a minute above a nanosecond.
	maxRate = 10_000_000_000
)

// A Key admits a client. It does not hold the secret itself.
type Key struct {
	digest digest
	name   string
	// requestsPerMinute and tokensPerMinute are 0 where there is no limit.
	requestsPerMinute, tokensPerMinute int64
	// MayPin, MayPrioritize and MayNameTenants say which steering headers the client may send.
	MayPin, MayPrioritize, MayNameTenants bool
	// Class is that of its requests, or empty.
	Class string
	// choices are the further classes that the client may ask for, joined by +, or anyClass.
	choices string
}

const (
	anyClass = "*"
	// ClassNames says what IsClassName takes.
	ClassNames = "1 to 64 letters, digits and ._-"
	keyForm    = "KEY[,name=NAME][,rpm=N][,tpm=N][,class=NAME][,classes[=A+B]][,pin][,priority][,tenants]"
)

// IsClassName reports whether a class may be called so.
func IsClassName(name string) bool { return className.MatchString(name) }

// MayChoose reports whether the client may ask for a class.
func (k *Key) MayChoose(class string) bool {
	return class == k.Class || k.choices == anyClass || slices.Contains(strings.Split(k.choices, "+"), class)
}

var (
	keyName   = regexp.MustCompile(`^[\pL\pM\pN._@:/+-]{1,64}$`)
	className = regexp.MustCompile(`^[\pL\pM\pN._-]{1,64}$`)
	keyOption = regexp.MustCompile(`^((name|rpm|tpm|class|classes)=.*|pin|priority|classes|tenants)$`)
)

// ParseKey reads a secret and its options, as keyForm shows them.
func ParseKey(text string) (Key, error) {
	parts := strings.Split(text, ",")
	secret := strings.TrimSpace(parts[0])
	if secret == "" {
		return Key{}, errors.New("an API key is empty")
	}
	key := Key{digest: digestOf(secret)}
	for _, part := range parts[1:] {
		if err := key.set(part); err != nil {
			return Key{}, err
		}
	}
	if key.name == secret || len(secret) >= 8 && strings.Contains(key.name, secret) {
		return Key{}, errors.New("name= holds the key, and metrics show names")
	}
	return key, nil
}

func (k *Key) set(part string) (err error) {
	option, value, valued := strings.Cut(part, "=")
	option, value = strings.TrimSpace(option), strings.TrimSpace(value)
	switch {
	case option == "pin" && !valued:
		k.MayPin = true
	case option == "priority" && !valued:
		k.MayPrioritize = true
	case option == "tenants" && !valued:
		k.MayNameTenants = true
	case option == "class" && k.Class == "":
		k.Class = value
		if !IsClassName(value) {
			err = errors.New("class= takes " + ClassNames)
		}
	case option == "classes" && k.choices == "" && !valued:
		k.choices = anyClass
	case option == "classes" && k.choices == "":
		k.choices = value
		if slices.ContainsFunc(strings.Split(value, "+"), func(name string) bool { return !IsClassName(name) }) {
			err = errors.New("classes= takes names of " + ClassNames + " with + between them")
		}
	case option == "name" && k.name == "":
		k.name = value
		if !keyName.MatchString(value) {
			err = errors.New("name= takes 1 to 64 letters, digits and ._@:/+-")
		}
	case option == "rpm" && k.requestsPerMinute == 0:
		k.requestsPerMinute, err = parseRate(option, value)
	case option == "tpm" && k.tokensPerMinute == 0:
		k.tokensPerMinute, err = parseRate(option, value)
	default:
		err = errors.New("an API key has the form " + keyForm + "; give the flag or a line once for each key")
	}
	return err
}

func parseRate(option, value string) (int64, error) {
	n, err := strconv.ParseInt(value, 10, 64)
	if err != nil || n < 1 || n > maxRate {
		return 0, fmt.Errorf("%s= takes a whole number from 1 to %d; leave it out for no limit", option, int64(maxRate))
	}
	return n, nil
}

// parseKeys reads one key a line. An error names the path and the line.
func parseKeys(path, text string) ([]Key, error) {
	type listed struct{ index, line int }
	var keys []Key
	seen := map[digest]listed{}
	for number, line := range textfile.Lines(text) {
		key, err := parseKeyLine(line)
		if err != nil {
			return nil, fmt.Errorf("%s:%d: %w", path, number, err)
		}
		switch first, again := seen[key.digest]; {
		case again && keys[first.index] != key:
			return nil, fmt.Errorf("%s:%d: line %d has the same key with other options", path, number, first.line)
		case again:
		case len(keys) == maxKeys:
			return nil, fmt.Errorf("%s:%d: the file is over the limit of %d keys", path, number, maxKeys)
		default:
			seen[key.digest], keys = listed{len(keys), number}, append(keys, key)
		}
	}
	return keys, nil
}

// parseKeyLine is stricter than ParseKey, since no shell has tidied a file's text.
func parseKeyLine(line string) (Key, error) {
	secret, _, _ := strings.Cut(line, ",")
	secret = strings.TrimSpace(secret)
	if err := checkSecret(secret); err != nil {
		return Key{}, fmt.Errorf("bad key: %w (options follow the key after commas)", err)
	}
	if keyOption.MatchString(secret) {
		return Key{}, errors.New("the line starts with an option; put the key first")
	}
	return ParseKey(line)
}
