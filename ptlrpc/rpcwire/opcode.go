package rpcwire

import (
	"fmt"
	"strconv"
	"strings"
)

// Opcode names an operation.
type Opcode uint32

// The operations, including those that current servers have dropped.
const (
	OSTReply            Opcode = 0
	OSTGetattr          Opcode = 1
	OSTSetattr          Opcode = 2
	OSTRead             Opcode = 3
	OSTWrite            Opcode = 4
	OSTCreate           Opcode = 5
	OSTDestroy          Opcode = 6
	OSTGetInfo          Opcode = 7
	OSTConnect          Opcode = 8
	OSTDisconnect       Opcode = 9
	OSTPunch            Opcode = 10
	OSTOpen             Opcode = 11
	OSTClose            Opcode = 12
	OSTStatfs           Opcode = 13
	OSTSync             Opcode = 16
	OSTSetInfo          Opcode = 17
	OSTQuotacheck       Opcode = 18
	OSTQuotactl         Opcode = 19
	OSTQuotaAdjustQunit Opcode = 20
	OSTLadvise          Opcode = 21
	OSTFallocate        Opcode = 22
	OSTSeek             Opcode = 23

	MDSGetattr         Opcode = 33
	MDSGetattrName     Opcode = 34
	MDSClose           Opcode = 35
	MDSReint           Opcode = 36
	MDSReadpage        Opcode = 37
	MDSConnect         Opcode = 38
	MDSDisconnect      Opcode = 39
	MDSGetRoot         Opcode = 40
	MDSStatfs          Opcode = 41
	MDSPin             Opcode = 42
	MDSUnpin           Opcode = 43
	MDSSync            Opcode = 44
	MDSDoneWriting     Opcode = 45
	MDSSetInfo         Opcode = 46
	MDSQuotacheck      Opcode = 47
	MDSQuotactl        Opcode = 48
	MDSGetxattr        Opcode = 49
	MDSSetxattr        Opcode = 50
	MDSWritepage       Opcode = 51
	MDSIsSubdir        Opcode = 52
	MDSGetInfo         Opcode = 53
	MDSHSMStateGet     Opcode = 54
	MDSHSMStateSet     Opcode = 55
	MDSHSMAction       Opcode = 56
	MDSHSMProgress     Opcode = 57
	MDSHSMRequest      Opcode = 58
	MDSHSMCTRegister   Opcode = 59
	MDSHSMCTUnregister Opcode = 60
	MDSSwapLayouts     Opcode = 61
	MDSRmFID           Opcode = 62
	MDSBatch           Opcode = 63
	MDSHSMDataVersion  Opcode = 64

	LDLMEnqueue    Opcode = 101
	LDLMConvert    Opcode = 102
	LDLMCancel     Opcode = 103
	LDLMBLCallback Opcode = 104
	LDLMCPCallback Opcode = 105
	LDLMGLCallback Opcode = 106
	LDLMSetInfo    Opcode = 107

	MGSConnect    Opcode = 250
	MGSDisconnect Opcode = 251
	MGSException  Opcode = 252
	MGSTargetReg  Opcode = 253
	MGSTargetDel  Opcode = 254
	MGSSetInfo    Opcode = 255
	MGSConfigRead Opcode = 256

	OBDPing       Opcode = 400
	OBDLogCancel  Opcode = 401
	OBDQCCallback Opcode = 402
	OBDIdxRead    Opcode = 403

	LogOpen       Opcode = 501
	LogNextBlock  Opcode = 502
	LogReadHeader Opcode = 503
	LogWriteRec   Opcode = 504
	LogClose      Opcode = 505
	LogConnect    Opcode = 506
	LogCatinfo    Opcode = 507
	LogPrevBlock  Opcode = 508
	LogDestroy    Opcode = 509

	QuotaDqacq     Opcode = 601
	QuotaDqrel     Opcode = 602
	SeqQuery       Opcode = 700
	SecCtxInit     Opcode = 801
	SecCtxInitCont Opcode = 802
	SecCtxFini     Opcode = 803
	FLDQuery       Opcode = 900
	FLDRead        Opcode = 901
	OutUpdate      Opcode = 1000
	LFSCKNotify    Opcode = 1101
	LFSCKQuery     Opcode = 1102
)

var opcodeNames = map[Opcode]string{
	OSTReply:            "OST_REPLY",
	OSTGetattr:          "OST_GETATTR",
	OSTSetattr:          "OST_SETATTR",
	OSTRead:             "OST_READ",
	OSTWrite:            "OST_WRITE",
	OSTCreate:           "OST_CREATE",
	OSTDestroy:          "OST_DESTROY",
	OSTGetInfo:          "OST_GET_INFO",
	OSTConnect:          "OST_CONNECT",
	OSTDisconnect:       "OST_DISCONNECT",
	OSTPunch:            "OST_PUNCH",
	OSTOpen:             "OST_OPEN",
	OSTClose:            "OST_CLOSE",
	OSTStatfs:           "OST_STATFS",
	OSTSync:             "OST_SYNC",
	OSTSetInfo:          "OST_SET_INFO",
	OSTQuotacheck:       "OST_QUOTACHECK",
	OSTQuotactl:         "OST_QUOTACTL",
	OSTQuotaAdjustQunit: "OST_QUOTA_ADJUST_QUNIT",
	OSTLadvise:          "OST_LADVISE",
	OSTFallocate:        "OST_FALLOCATE",
	OSTSeek:             "OST_SEEK",
	MDSGetattr:          "MDS_GETATTR",
	MDSGetattrName:      "MDS_GETATTR_NAME",
	MDSClose:            "MDS_CLOSE",
	MDSReint:            "MDS_REINT",
	MDSReadpage:         "MDS_READPAGE",
	MDSConnect:          "MDS_CONNECT",
	MDSDisconnect:       "MDS_DISCONNECT",
	MDSGetRoot:          "MDS_GET_ROOT",
	MDSStatfs:           "MDS_STATFS",
	MDSPin:              "MDS_PIN",
	MDSUnpin:            "MDS_UNPIN",
	MDSSync:             "MDS_SYNC",
	MDSDoneWriting:      "MDS_DONE_WRITING",
	MDSSetInfo:          "MDS_SET_INFO",
	MDSQuotacheck:       "MDS_QUOTACHECK",
	MDSQuotactl:         "MDS_QUOTACTL",
	MDSGetxattr:         "MDS_GETXATTR",
	MDSSetxattr:         "MDS_SETXATTR",
	MDSWritepage:        "MDS_WRITEPAGE",
	MDSIsSubdir:         "MDS_IS_SUBDIR",
	MDSGetInfo:          "MDS_GET_INFO",
	MDSHSMStateGet:      "MDS_HSM_STATE_GET",
	MDSHSMStateSet:      "MDS_HSM_STATE_SET",
	MDSHSMAction:        "MDS_HSM_ACTION",
	MDSHSMProgress:      "MDS_HSM_PROGRESS",
	MDSHSMRequest:       "MDS_HSM_REQUEST",
	MDSHSMCTRegister:    "MDS_HSM_CT_REGISTER",
	MDSHSMCTUnregister:  "MDS_HSM_CT_UNREGISTER",
	MDSSwapLayouts:      "MDS_SWAP_LAYOUTS",
	MDSRmFID:            "MDS_RMFID",
	MDSBatch:            "MDS_BATCH",
	MDSHSMDataVersion:   "MDS_HSM_DATA_VERSION",
	LDLMEnqueue:         "LDLM_ENQUEUE",
	LDLMConvert:         "LDLM_CONVERT",
	LDLMCancel:          "LDLM_CANCEL",
	LDLMBLCallback:      "LDLM_BL_CALLBACK",
	LDLMCPCallback:      "LDLM_CP_CALLBACK",
	LDLMGLCallback:      "LDLM_GL_CALLBACK",
	LDLMSetInfo:         "LDLM_SET_INFO",
	MGSConnect:          "MGS_CONNECT",
	MGSDisconnect:       "MGS_DISCONNECT",
	MGSException:        "MGS_EXCEPTION",
	MGSTargetReg:        "MGS_TARGET_REG",
	MGSTargetDel:        "MGS_TARGET_DEL",
	MGSSetInfo:          "MGS_SET_INFO",
	MGSConfigRead:       "MGS_CONFIG_READ",
	OBDPing:             "OBD_PING",
	OBDLogCancel:        "OBD_LOG_CANCEL",
	OBDQCCallback:       "OBD_QC_CALLBACK",
	OBDIdxRead:          "OBD_IDX_READ",
	LogOpen:             "LLOG_ORIGIN_HANDLE_CREATE",
	LogNextBlock:        "LLOG_ORIGIN_HANDLE_NEXT_BLOCK",
	LogReadHeader:       "LLOG_ORIGIN_HANDLE_READ_HEADER",
	LogWriteRec:         "LLOG_ORIGIN_HANDLE_WRITE_REC",
	LogClose:            "LLOG_ORIGIN_HANDLE_CLOSE",
	LogConnect:          "LLOG_ORIGIN_CONNECT",
	LogCatinfo:          "LLOG_CATINFO",
	LogPrevBlock:        "LLOG_ORIGIN_HANDLE_PREV_BLOCK",
	LogDestroy:          "LLOG_ORIGIN_HANDLE_DESTROY",
	QuotaDqacq:          "QUOTA_DQACQ",
	QuotaDqrel:          "QUOTA_DQREL",
	SeqQuery:            "SEQ_QUERY",
	SecCtxInit:          "SEC_CTX_INIT",
	SecCtxInitCont:      "SEC_CTX_INIT_CONT",
	SecCtxFini:          "SEC_CTX_FINI",
	FLDQuery:            "FLD_QUERY",
	FLDRead:             "FLD_READ",
	OutUpdate:           "OUT_UPDATE",
	LFSCKNotify:         "LFSCK_NOTIFY",
	LFSCKQuery:          "LFSCK_QUERY",
}

// String returns Lustre's name, such as OST_WRITE, or the number if it has none.
func (o Opcode) String() string {
	if name, ok := opcodeNames[o]; ok {
		return name
	}
	return strconv.FormatUint(uint64(o), 10)
}

// ParseOpcode reads a name, in either case, or a number.
func ParseOpcode(text string) (Opcode, error) {
	for o, name := range opcodeNames {
		if strings.EqualFold(name, text) {
			return o, nil
		}
	}
	number, err := strconv.ParseUint(text, 10, 32)
	if err != nil {
		return 0, fmt.Errorf("%q is not an opcode: give a name such as OST_WRITE, or a number", text)
	}
	return Opcode(number), nil
}

// IsConnect reports whether o connects to a target.
func (o Opcode) IsConnect() bool { return o == OSTConnect || o == MDSConnect || o == MGSConnect }

// Version returns the Body.Version that a server expects with o: the family of
// the operation, and format 3.
func (o Opcode) Version() uint32 {
	const obd, mds, ost, dlm, log, mgs = 0x10003, 0x20003, 0x30003, 0x40003, 0x50003, 0x60003
	switch {
	case o.IsConnect(), o == OSTDisconnect, o == MDSDisconnect, o == MGSDisconnect, o == OBDPing,
		o >= SecCtxInit && o <= SecCtxFini, o == LFSCKNotify, o == LFSCKQuery:
		return obd
	case o < MDSGetattr:
		return ost
	case o >= LDLMEnqueue && o < MGSConnect:
		return dlm
	case o >= MGSConnect && o < OBDPing:
		return mgs
	case o >= LogOpen && o < QuotaDqacq:
		return log
	}
	return mds
}
