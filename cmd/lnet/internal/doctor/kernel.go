package doctor

import (
	"strconv"
	"strings"

	"github.com/lnetgo/lnetgo/wire"
)

func joinNIDs(nids []wire.NID) string {
	const most = 8
	var texts []string
	for i, nid := range nids {
		if i == most {
			return strings.Join(texts, ", ") + " and " + strconv.Itoa(len(nids)-most) + " more"
		}
		texts = append(texts, nid.String())
	}
	return strings.Join(texts, ", ")
}
