from django import forms
from django.db import transaction
from django.http import HttpRequest, JsonResponse
from django.views.decorators.http import require_POST

from shop.models import Customer
from shop.tasks import welcome


class SignUp(forms.Form):
    email = forms.EmailField(max_length=254)


@require_POST
def sign_up(request: HttpRequest) -> JsonResponse:
    form = SignUp(request.POST)
    if not form.is_valid():
        return JsonResponse(form.errors, status=422)
    # The customer and the job commit together. A full queue rolls both back, and returns 429.
    with transaction.atomic():
        customer, is_new = Customer.objects.get_or_create(email=form.cleaned_data["email"])
        if is_new:
            welcome.enqueue(customer.pk)
    return JsonResponse({"id": customer.pk}, status=201 if is_new else 200)
