package access

import "testing"

func TestKeysChooseOnlyTheClassesThatTheyAreGiven(t *testing.T) {
	for options, want := range map[string]string{
		"": "", ",priority,pin,tenants": "", ",class=a": "a", ",class=a,classes=c": "ac", ", classes = b+c": "bc", ",classes": "abc",
		",class=": "error", ",class=a+b": "error", ",class=a,class=b": "error", ",classes=": "error", ",classes=*": "error", ",classes=a+": "error", ",tenants=no": "error",
	} {
		got := ""
		key, err := ParseKey("sk-secret" + options)
		for _, class := range []string{"a", "b", "c"} {
			if key.MayChoose(class) {
				got += class
			}
		}
		if err != nil {
			got = "error"
		}
		if got != want {
			t.Errorf("%q: got %q (%v), want %q", options, got, err, want)
		}
	}
}
