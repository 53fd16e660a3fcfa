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
		if inA[key] != inB[key] {
			changes = append(changes, fmt.Sprintf("%s %s against %s", key, cmp.Or(inA[key], "unset"), cmp.Or(inB[key], "unset")))
		}
	}
	return strings.Join(changes, ", "), cmp.Or(errA, errB)
}

func settingsOf(config suite.Config) (map[string]string, error) {
	text, err := json.Marshal(config)
	if err != nil {
		return nil, err
	}
	var values map[string]json.RawMessage
	err = json.Unmarshal(text, &values)
	settings := map[string]string{}
	for key, value := range values {
		settings[key] = string(value)
	}
	return settings, err
}
