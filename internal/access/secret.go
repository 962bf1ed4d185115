package access

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"unicode"

	"github.com/stoker-llm/stoker/internal/util/textfile"
)

// A digest stands in for a secret, so that comparing takes a time that depends on neither's text.
type digest = [sha256.Size]byte

func digestOf(secret string) digest { return sha256.Sum256([]byte(secret)) }

// Credential returns the secret that a request offers, in OpenAI's header or Anthropic's, or "".
func Credential(header http.Header) string {
	if scheme, secret, ok := strings.Cut(header.Get("Authorization"), " "); ok && strings.EqualFold(scheme, "Bearer") {
		return strings.TrimSpace(secret)
	}
	return header.Get("X-Api-Key")
}

// checkSecret refuses what is more likely a slip of the editor than a secret.
func checkSecret(secret string) error {
	switch {
	case secret == "":
		return errors.New("it is empty")
	case strings.ContainsAny(secret, "\ufffd\x00"):
		return errors.New("it is not text; save the file as UTF-8")
	case strings.ContainsFunc(secret, func(r rune) bool { return !unicode.IsGraphic(r) || unicode.IsSpace(r) }):
		return errors.New("it holds a space or an invisible character")
	case strings.ContainsAny(secret, `";`) || secret[0] == '\'':
		return errors.New("it holds a quotation mark or a semicolon")
	}
	return nil
}

// ReadSecret returns the only line of a file, comments and blank lines aside.
func ReadSecret(path string) (secret string, err error) {
	text, err := textfile.Read(path, maxFileBytes)
	if err != nil {
		return "", err
	}
	return parseSecret(path, text)
}

// Secret passes take the secret of a file, as ReadSecret finds it, now and whenever the file changes.
func (f *Files) Secret(flag, path string, take func(secret string)) error {
	return f.follow(flag, func(texts []string) error {
		secret, err := parseSecret(path, texts[0])
		if err == nil {
			take(secret)
		}
		return err
	}, path)
}

func parseSecret(path, text string) (secret string, err error) {
	for number, line := range textfile.Lines(text) {
		if secret != "" {
			return "", fmt.Errorf("%s:%d: want one line, with the secret alone", path, number)
		}
		if err := checkSecret(line); err != nil {
			return "", fmt.Errorf("%s:%d: bad secret: %w", path, number, err)
		}
		secret = line
	}
	if secret == "" {
		return "", fmt.Errorf("%s holds no secret", path)
	}
	return secret, nil
}

// followList passes the text of a file of secrets to take, unless it is what a
// writer leaves that has failed or not finished. A key cut short would be easy to guess.
func (f *Files) followList(flag, path string, take func(text string) error) error {
	return f.Whole(flag, path, "to admit nobody", take)
}

// Whole passes take a file's text, now and whenever it changes, unless it is empty or looks
// half-written. Purpose says why someone might want it empty. If take fails, it must change nothing.
func (f *Files) Whole(flag, path, purpose string, take func(text string) error) error {
	wasEnded := false
	return f.follow(flag, func(texts []string) error {
		text := strings.TrimRight(texts[0], " \t")
		ended := strings.HasSuffix(text, "\n") || strings.HasSuffix(text, "\r")
		switch {
		case strings.TrimSpace(text) == "":
			return fmt.Errorf("%s is empty; %s, leave a # comment in it", path, purpose)
		case wasEnded && !ended:
			return fmt.Errorf("%s looks half-written, as it no longer ends with a line break; add one if it is whole", path)
		}
		if err := take(text); err != nil {
			return err
		}
		wasEnded = ended
		return nil
	}, path)
}
