package report

import (
	"errors"
	"io"
	"math"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	jsonv1 "github.com/go-json-experiment/json/v1"
)

// jsonOptions are encoding/json's rules, except that every value can be written and no list is null.
var jsonOptions = json.JoinOptions(
	jsonv1.DefaultOptionsV1(),
	json.FormatNilSliceAsNull(false),
	json.FormatNilMapAsNull(false),
	jsontext.EscapeForHTML(false),
	jsontext.WithIndent("  "),
	json.WithMarshalers(json.JoinMarshalers(
		json.MarshalToFunc(finiteOrNull[float32]),
		json.MarshalToFunc(finiteOrNull[float64]),
	)),
)

func finiteOrNull[T float32 | float64](encoder *jsontext.Encoder, value T) error {
	if math.IsNaN(float64(value)) || math.IsInf(float64(value), 0) {
		return encoder.WriteToken(jsontext.Null)
	}
	return errors.ErrUnsupported // leaves the number to the default encoding
}

// JSON writes a report, or any other result, as one JSON value.
// An empty list is [], and a number that is not finite is null.
func JSON(w io.Writer, value any) error {
	encoded, err := json.Marshal(value, jsonOptions)
	if err != nil {
		return err
	}
	_, err = w.Write(append(encoded, '\n'))
	return err
}
