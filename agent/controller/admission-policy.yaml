# Limits who may change a Node's gpu-node-agent/ annotations, which the agent obeys.
# It needs Kubernetes 1.30, and works with or without the controller: docs/security.md.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpu-node-agent-annotations
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      # A write to the status changes annotations too.
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [nodes, nodes/status]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: not-the-node-itself
      expression: request.userInfo.username != 'system:node:' + object.metadata.name
    # Change these if you deploy either under another name or in another namespace.
    - name: not-the-controller-or-the-relay
      expression: >-
        !(request.userInfo.username in [
          'system:serviceaccount:kube-system:gpu-node-agent-controller',
          'system:serviceaccount:kube-system:gpu-node-agent-relay'
        ])
  variables:
    - name: before
      expression: "oldObject != null && has(oldObject.metadata.annotations) ? oldObject.metadata.annotations : {}"
    - name: after
      expression: "has(object.metadata.annotations) ? object.metadata.annotations : {}"
    - name: addsOrAlters
      expression: >-
        variables.after.exists(key, key.startsWith('gpu-node-agent/') &&
          !(key in variables.before && variables.before[key] == variables.after[key]))
    - name: removes
      expression: variables.before.exists(key, key.startsWith('gpu-node-agent/') && !(key in variables.after))
  validations:
    # The right is in an API group of its own, so that a role with every verb on Nodes lacks it.
    - expression: >-
        !(variables.addsOrAlters || variables.removes) ||
        authorizer.group('gpu-node-agent').resource('nodes').name(object.metadata.name).check('annotate').allowed()
      reason: Forbidden
      message: >-
        changing a Node's gpu-node-agent/ annotations takes the ClusterRole gpu-node-agent-annotator;
        ask a cluster administrator to bind it to you
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpu-node-agent-annotations
spec:
  policyName: gpu-node-agent-annotations
  validationActions: [Deny]
---
# Bind this to whoever runs `fleet` or writes gpu-node-agent/settings. That includes a program
# that copies the annotation from a template onto new Nodes. It gives no right to patch Nodes.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpu-node-agent-annotator
rules:
  - apiGroups: [gpu-node-agent]
    resources: [nodes]
    verbs: [annotate]
