package diff

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/torchparity/torchparity/conformance/suite"
)

// changedSettings lists the keys of config.json at which two cases differ, or returns "".
func changedSettings(a, b suite.Config) (string, error) {
	inA, errA := settingsOf(a)
	inB, errB := settingsOf(b)
	var changes []string
	for _, key := range namesIn(inA, inB) {
		if was, is := cmp.Or(string(inA[key]), "unset"), cmp.Or(string(inB[key]), "unset"); was != is {
			changes = append(changes, fmt.Sprintf("%s %s against %s", key, was, is))
		}
	}
	return strings.Join(changes, ", "), cmp.Or(errA, errB)
}

func settingsOf(config suite.Config) (settings map[string]json.RawMessage, err error) {
	text, err := json.Marshal(config)
	if err == nil {
		err = json.Unmarshal(text, &settings)
	}
	return settings, err
}
